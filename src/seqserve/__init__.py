"""Fast Transformer classifiers and forecasters for sequences."""
