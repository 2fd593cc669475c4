"""Scores in detail, and the shared items of a comparison."""
