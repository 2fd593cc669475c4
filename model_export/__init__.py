"""Training, importing and exporting. Needs the `train` extra."""
