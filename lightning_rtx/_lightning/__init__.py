"""The adapters for Lightning. They translate its hooks into calls on the core."""
