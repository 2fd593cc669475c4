"""The models that `seqserve demo` trains on generated data."""
