"""The series classifier beside a CNN, an LSTM and MultiRocket, for docs/classification.md."""
