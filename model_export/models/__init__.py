"""Torch models. Each module has a `forward`, and an `emit` that writes the same to a graph."""
