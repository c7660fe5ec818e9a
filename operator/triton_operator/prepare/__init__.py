"""Turns a source into checked files and a config in staging. Start at run.py."""
