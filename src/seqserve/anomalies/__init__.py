"""`/anomalies`: how surprising each step of a series is, given the steps before it."""
