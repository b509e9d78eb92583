"""`python -m lightning_rtx` is the `lightning-rtx` command."""

from lightning_rtx._cli import app

if __name__ == "__main__":
    app(prog_name="lightning-rtx")
