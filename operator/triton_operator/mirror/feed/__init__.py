"""The operator's side: what is on offer, which mirrors there are, and what they are asked to prove."""
