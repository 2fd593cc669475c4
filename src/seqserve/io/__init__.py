"""Data files, as people really save them."""
