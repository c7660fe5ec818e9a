"""What `validate` checks, with no cluster, bucket or server."""
