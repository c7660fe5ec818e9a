"""Runs the prepare step in a Job's pod, and checks what comes back."""
