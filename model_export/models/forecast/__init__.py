"""The trained forecaster with its heads, and Chronos."""
