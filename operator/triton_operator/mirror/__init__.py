"""Replicas with their own volumes: the feed that the operator serves, and the sidecar that follows it."""
