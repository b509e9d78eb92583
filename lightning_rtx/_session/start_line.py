"""The one line that says how a run is set up."""

import sys

from lightning_rtx._comm import RingEngine, kernel_name
from lightning_rtx._config import RingConfig
from lightning_rtx._errors import plural
from lightning_rtx._session.world import World


def say(line: str) -> None:
    """Print to standard error, since the standard output is the script's alone."""
    print(line, file=sys.stderr, flush=True)


def start_line(config: RingConfig, world: World, ring: RingEngine | None, *more: str) -> str:
    size, device = world.size or 1, world.device
    ranks = f"{size} {plural('rank', size)} on {device.type}"
    if device.type == "cuda" and world.comm().backends.get("cuda") == "gloo":
        ranks += " over gloo"
    parts = [ranks]
    if config.enable:
        codec = "exact" if config.compression == "none" else config.compression
        kernels = f"on {kernel_name(device)} kernels" if size > 1 else "with nothing to send"
        parts.append(f"{codec} ring {kernels}")
    else:
        parts.append("ring off, DDP's own all-reduce")
    if config.enable and size > 2 and ring:  # on two ranks, both algorithms are one
        parts.append(f"algorithm {ring.algorithm}")
    return "lightning-rtx: " + ", ".join([*parts, *more])
