"""Formats that are not ours to change: sb3-contrib's, and those of our earlier releases."""
