"""Pretrained models on real data, beside the other ways to run them."""
