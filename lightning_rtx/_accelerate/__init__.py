"""The adapters for Accelerate and transformers."""
