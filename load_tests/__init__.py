"""Benchmarks and load tests, beside their peers."""
