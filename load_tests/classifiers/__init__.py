"""The default series classifier on real data, beside a release and MultiRocket."""
