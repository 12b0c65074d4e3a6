"""The parts of `paceline.Loop`."""
