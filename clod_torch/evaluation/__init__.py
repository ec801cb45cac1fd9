"""Average precision and score tables."""
