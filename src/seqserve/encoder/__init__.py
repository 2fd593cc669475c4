"""Encoder models: an input (series, text or image) and a head (classify, regress or embed)."""
