"""The line that says how a run is set up."""

import math
import sys
from collections.abc import Iterable

from torch import nn

from lightning_rtx._comm import RingEngine, gradient_bytes, kernel_name
from lightning_rtx._config import RingConfig, changed
from lightning_rtx._errors import plural
from lightning_rtx._session.models import Models
from lightning_rtx._session.world import World


def say(line: str) -> None:
    """Print to standard error, since the standard output is the script's alone."""
    print(line, file=sys.stderr, flush=True)


def start_line(
    config: RingConfig,
    world: World,
    ring: RingEngine | None,
    models: Iterable[nn.Module],
    *more: str,
) -> str:
    size, device = world.size or 1, world.device
    ranks = f"{size} {plural('rank', size)} on {device.type}"
    if device.type == "cuda" and world.comm().backends.get("cuda") == "gloo":
        ranks += " over gloo"
    parts = [ranks]
    if config.enable:
        nbytes = max((gradient_bytes(model.parameters()) for model in models), default=math.inf)
        codec = config.compression_for(nbytes).replace("none", "exact")
        kernels = f"on {kernel_name(device)} kernels" if size > 1 else "with nothing to send"
        parts.append(f"{codec} ring {kernels}")
        if config.has_feedback and codec != "exact" and size > 1:
            parts.append("error feedback")
    else:
        parts.append("ring off, DDP's own all-reduce")
    if config.enable and size > 2 and ring:  # on two ranks, both algorithms are one
        parts.append(f"algorithm {ring.algorithm}")
    return "lightning-rtx: " + ", ".join([*parts, *more])


def options_of(models: Models) -> list[str]:
    """Name each option that acts, apart from those of the ring and of elasticity."""
    config, amp, layout = models.config, models.amp, models.layout
    sharding, size, local_steps = config.sharding, models.world.size or 1, models.local_steps
    casting = [name for name in changed(config.amp) if name.startswith(("custom_", "use_"))]
    frozen_gib = models.frozen.nbytes / 2**30 if models.frozen else 0
    acts = {
        f"amp level {amp.level}": amp.level != "o1",
        f"amp {' and '.join(casting)}": amp.casts is not None,
        f"sharding stage {layout.stage}": layout.stage,
        f"in groups of {layout.degree}": layout.stage and layout.degree < size,
        f"{sharding.param_compression} weights": layout.stage
        and sharding.param_compression != "none",
        "overlapped weights": layout.stage and sharding.enable_overlap,
        f"hierarchical in machines of {layout.local_size}": layout.local_size < size,
        "offload": config.offload.enable,
        f"offload of {frozen_gib:.3g} GiB of frozen weights": config.offload.frozen,
        "recompute": config.recompute.enable,
        "qat": config.qat.enable,
        "tuning": config.tuning.enable,
        f"gradient_merge of {config.gradient_merge.k_steps}": config.gradient_merge.enable,
    }
    found = [name for name, is_on in acts.items() if is_on]
    if local_steps is not None:
        count, every = len(local_steps.workers.ranks), config.local_steps.every
        found.append(f"local steps on {count} workers, exchanging every {every}")
    return found
