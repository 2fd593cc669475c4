"""Scores a model on rows whose right answers are known."""
