"""`/forecast`: the forecasters' tasks, their answers, and backtests."""
