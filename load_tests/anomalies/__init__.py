"""Anomaly scores: NAB, false flags on clean noise, and cost."""
