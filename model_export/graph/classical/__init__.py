"""Classical forecasts and their blend with a network's: twins of the kernels in `classical/`."""
