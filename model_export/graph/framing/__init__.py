"""The operators around each network that take raw values in and give the user's units out."""
