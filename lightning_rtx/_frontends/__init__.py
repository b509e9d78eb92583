"""The front ends. Each translates the hooks of one framework into calls on a `Session`."""
