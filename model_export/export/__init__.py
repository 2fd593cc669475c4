"""Turns a network into a verified bundle with its report, and checks it before its release."""
