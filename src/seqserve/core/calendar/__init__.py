"""The arithmetic behind `grid`: inferring a frequency, and counting and taking its steps."""
