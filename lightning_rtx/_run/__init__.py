"""`lightning-rtx run`: put this package in the place of DDP, in a program that does not know it.

`launch` starts the command with the folder `startup` on Python's path. Its `sitecustomize` calls
`patches.install` in every Python process below the command.
"""

PID_VARIABLE = "LIGHTNING_RTX_RUN_PID"
"""It holds the id of the command's own process."""
