"""Preparing histories for forecasters, finishing their answers, and backtesting them."""
