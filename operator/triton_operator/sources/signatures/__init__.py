"""OpenSSF model signatures: the keys that are trusted, and what a model.sig states."""
