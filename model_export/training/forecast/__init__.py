"""Training a forecaster on a table of series."""
