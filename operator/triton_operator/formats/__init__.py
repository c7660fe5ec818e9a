"""The model formats, one file each, behind the interface in base.py."""
