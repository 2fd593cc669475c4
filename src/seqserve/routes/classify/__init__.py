"""Preparing inputs for classifiers, finishing their answers, and scoring them."""
