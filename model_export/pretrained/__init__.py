"""Published checkpoints, mapped onto our modules."""
