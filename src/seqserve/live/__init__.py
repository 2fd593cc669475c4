"""The record of what was served, the actuals that arrive later, and the scores of the two."""
