"""The front end for the `Trainer` of transformers."""
