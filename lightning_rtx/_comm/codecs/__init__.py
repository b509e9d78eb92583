"""The wire format, and the kernels that read and write it."""
