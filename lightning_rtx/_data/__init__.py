"""One global batch, and one order of the data, on any number of ranks."""
