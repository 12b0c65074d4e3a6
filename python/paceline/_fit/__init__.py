"""Saves and resumes Keras's `fit`, under --auto-resume."""
