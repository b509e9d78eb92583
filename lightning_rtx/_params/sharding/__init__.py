"""Spread the optimizer's state, the gradients and the parameters over the ranks."""
