"""`lightning-rtx run`: put this package in the place of DDP, in a program that does not know it.

`launch` starts the command with the folder `startup` on Python's path. Its `sitecustomize` calls
`patches.install` in every Python process below the command.
"""

PID_VARIABLE = "LIGHTNING_RTX_RUN_PID"
"""It holds the id of the command's own process."""
LOADING_VARIABLE = "LIGHTNING_RTX_RUN_LOADING"
"""It says which weights must not stay on a card while the program loads: "all" or "quantised"."""
INDEX_VARIABLE = "LIGHTNING_RTX_RUN_INDEX"
"""It holds the path and the name of the index by which ranks share weights as they load them."""
