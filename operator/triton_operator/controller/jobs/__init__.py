"""Starts and follows the Kubernetes Jobs that run the prepare step."""
