"""Time the speed settings on the user's model, and adopt the fastest."""
