"""The default series classifier on real data, beside MultiRocket."""
