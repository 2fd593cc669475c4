"""A request from its head to its reply, our own routes, and the page."""
