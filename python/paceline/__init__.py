"""Paceline inside the script's process. The agent embeds this package."""
