"""Training a classifier of numeric sequences."""
