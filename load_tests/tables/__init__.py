"""Times whole calls, from the caller's table to the caller's table."""
