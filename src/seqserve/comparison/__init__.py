"""Several models scored on the same rows, and whether one beats another."""
