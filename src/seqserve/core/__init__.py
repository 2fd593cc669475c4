"""Panels, times and frequencies, and errors. No files are read here."""
