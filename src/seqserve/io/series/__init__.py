"""Tables of series to forecast: wide, long, or one series a row."""

from .reading import Dataset, read_dataset, read_series

__all__ = ["Dataset", "read_dataset", "read_series"]
