"""Stores other than MinIO, on loopback: real ones where they can run here, and fakes where not."""
