"""Scoring a forecaster on steps whose values are known."""
