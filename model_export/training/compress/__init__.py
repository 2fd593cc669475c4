"""Distilling and pruning a classifier."""
