"""oci://: a registry's API, what its manifests hold, and pull Secrets."""
