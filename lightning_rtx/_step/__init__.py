"""The optimizer step as a transaction: it happens on every rank, or on none."""
