"""The series classifier beside a CNN, an LSTM and MultiRocket: the tables of docs/accuracy.md."""
