"""The writer of the record."""
