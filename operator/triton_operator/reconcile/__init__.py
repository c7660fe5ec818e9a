"""One pass over one model: observe, plan, act, and say how things stand. Start at run.py."""
