"""Scores models on rows whose right answers are known.

`items` and `backtest` run a model, and put its answers beside the actual values in a table.
`metrics` has each score as a function of such a table. `scoring` is the command `evaluate`, and
`compare` bootstraps several models on the rows that `learned` finds to be new to all of them.
"""
