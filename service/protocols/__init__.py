"""Other servers' protocols. Each file has one's routes, as translations of ours."""
