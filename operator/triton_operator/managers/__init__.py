"""TritonModelStorageManager, and one subclass for each model format."""
