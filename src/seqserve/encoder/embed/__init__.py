"""Embeddings: the vector that a model makes of a text or a sequence."""
