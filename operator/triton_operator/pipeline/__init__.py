"""One pass over one model: observe, plan, prepare, publish, roll out, status."""
