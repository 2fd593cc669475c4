"""Which version of a model is served, and the moves that change it."""
