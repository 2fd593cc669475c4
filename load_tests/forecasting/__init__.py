"""Forecast accuracy on public sets, with no training and trained."""
