"""Translations between other products' protocols and our routes."""
