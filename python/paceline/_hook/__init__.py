"""Paceline's hook. It tells the agent what only the Python process itself can know.

It runs before every Python program of the job, on Python 3.6 and later. So it imports almost
nothing, and no failure of its own may reach the program.
"""
