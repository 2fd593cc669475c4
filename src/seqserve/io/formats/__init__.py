"""Files, request bodies and data frames, each read as pieces of a `Table`."""
