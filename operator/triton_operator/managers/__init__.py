"""TritonModelStorageManager: the one config generator and the one existence check."""
