"""Takes staged files live on the volume and on Triton, or takes them back. Start at publisher.py."""
