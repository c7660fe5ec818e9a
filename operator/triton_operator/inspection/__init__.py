"""Probes of a loaded model. The operator's process imports only the modules that hold plain data."""
