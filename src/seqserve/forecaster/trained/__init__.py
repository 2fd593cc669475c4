"""The forecasters that `seqserve train forecaster` makes."""
