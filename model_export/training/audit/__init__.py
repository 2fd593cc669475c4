"""`seqserve audit`: finds the labels that look wrong."""
