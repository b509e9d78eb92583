"""The one line that says how a run is set up."""

from lightning_rtx._comm import RingEngine, kernel_name
from lightning_rtx._config import RingConfig
from lightning_rtx._session.world import World


def start_line(config: RingConfig, world: World, ring: RingEngine | None, *more: str) -> str:
    size, device = world.size or 1, world.device
    parts = [f"{size} rank{'s' * (size > 1)} on {device.type}"]
    if device.type == "cuda" and world.comm().backends.get("cuda") == "gloo":
        parts[0] += " over gloo"
    if config.enable:
        codec = "exact" if config.compression == "none" else config.compression
        kernels = f"on {kernel_name(device)} kernels" if size > 1 else "with nothing to send"
        parts += [f"{codec} ring {kernels}"]
    else:
        parts += ["ring off, DDP's own all-reduce"]
    if config.enable and size > 2 and ring:  # on two ranks, both algorithms are one
        parts += [f"algorithm {ring.algorithm}"]
    return "lightning-rtx: " + ", ".join([*parts, *more])
