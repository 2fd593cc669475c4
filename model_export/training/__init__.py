"""From a data file to a trained network."""
