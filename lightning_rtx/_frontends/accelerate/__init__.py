"""The front end for Accelerate."""
