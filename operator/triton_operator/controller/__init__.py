"""Everything that knows Kubernetes: watches, scheduling, status, Events, metrics and Jobs."""
