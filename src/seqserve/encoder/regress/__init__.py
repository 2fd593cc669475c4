"""`/regress`: a number and its interval for each series or text."""
