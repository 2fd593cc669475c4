"""Times as people and programs write them, read into `Times`."""
