"""Codebooks, descriptor encoding and region pooling."""
