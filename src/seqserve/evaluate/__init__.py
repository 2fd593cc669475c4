"""Scores models on a holdout: inputs whose right answers are known.

`scoring.HOLDOUTS` names each kind of model's holdout, which is in `items` or `backtest`. A holdout
runs a model, and puts its answers beside the actual values in a table. `metrics` has each score as
a function of such a table, and `summary` puts scores into words. `scoring` and `compare` are the
two commands.
"""
