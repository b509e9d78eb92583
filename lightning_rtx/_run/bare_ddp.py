"""Give the ring to a `DistributedDataParallel` that the program has made by itself.

The loop around it is out of our sight, so it gets nothing else but `offload.frozen`.
"""

import contextlib
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._comm import Communicator, ProcessGroup, RingEngine, attach_ring, bypass_in
from lightning_rtx._compat.hooks import before_calls
from lightning_rtx._compat.modules import outside_compiled_code
from lightning_rtx._config import RTXConfig, flatten, resolve_config
from lightning_rtx._errors import ConfigError
from lightning_rtx._health import Health, close_at_exit
from lightning_rtx._params import FrozenWeights, left_out
from lightning_rtx._report import report_on_ring
from lightning_rtx._run import notices, obstacles
from lightning_rtx._session import World
from lightning_rtx._session.start_line import say, start_line

_LACKS = (
    "bare DDP. Its loop gets the ring alone: no agreed loss scale, no skipping of bad steps, no "
    "check of the batch size and no exact resume."
)
_ACT = ("ring.", "offload.frozen", "offload.resident_gib", "report.")

_rings: dict[ProcessGroup, RingEngine] = {}
"""The models of one group share a ring. It is kept, so that all ranks make each one together."""


def obstacle(model: DistributedDataParallel) -> str | None:
    comm = Communicator.of(model.process_group) if model.process_group.size() > 1 else None
    if comm is None:
        return notices.ONE_DEVICE
    if feature := bypass_in(model):
        return f"its DistributedDataParallel has {feature}"
    backend = comm.backends.get(model.device_type)
    if backend not in ("gloo", "nccl"):
        return f"it uses the backend {backend}"
    return obstacles.of_device(model.device_type)


@contextlib.contextmanager
def offloading(wrapper: nn.Module, module: nn.Module, group: Any) -> Iterator[None]:
    """Enter this around DDP's `__init__`, after the program has moved the module to its device."""
    config, first = resolve_config(None), next(module.parameters(), None)
    if not config.offload.frozen or first is None:
        yield
        return
    comm = Communicator.of(group, device=first.device if first.is_cuda else None)
    frozen = FrozenWeights(config, 0, comm, first.device)
    frozen.restore_trained(module)
    with left_out(module, frozen.join(module, comm)):
        yield
    forwards = itertools.count()

    def before_forward(*_: object) -> None:
        """The batch before is over, which is all that we can see of a step."""
        if torch.is_grad_enabled() and next(forwards):
            frozen.after_step(())

    before_calls(wrapper, outside_compiled_code(before_forward))


def attach(model: DistributedDataParallel) -> None:
    """All ranks of the model's group call this together, as they have called its `__init__`."""
    config, group = resolve_config(None), model.process_group
    if not config.ring.enable:
        notices.say_left_alone("ring.enable is false, and a bare DDP loop gets only the ring")
        return
    if group not in _rings:
        # A new group needs all ranks, and only those of the model's group are here.
        given = None if group is Communicator.of().group else group
        _rings[group] = RingEngine(given, config.ring, on_connected=Health().start)
        close_at_exit(_rings[group])
    reducer = attach_ring(_rings[group], model, is_provisional=True)
    assert reducer is not None
    report_on_ring(config, _rings[group], model, reducer)
    world = World(group.size(), device=model.device)
    reducer.on_first_use = partial(_begin, config, world, _rings[group], model.module)


def _begin(config: RTXConfig, world: World, ring: RingEngine, module: nn.Module) -> None:
    """Until its first backward, the program might have brought a hook or a `Ring` of its own."""
    if config.ring.has_feedback:
        raise ConfigError(
            "ring.error_feedback=True cannot act on a bare DistributedDataParallel, whose loop "
            "lightning-rtx run cannot see. With int2 it is the default. Set it to false, or use "
            "Lightning or Accelerate."
        )
    defaults = flatten(RTXConfig())
    for name, value in flatten(config).items():
        if value != defaults[name] and (name == "ring.bucket_mb" or not name.startswith(_ACT)):
            raise ConfigError(
                f"{name}={value!r} cannot act on a bare DistributedDataParallel, whose loop "
                "lightning-rtx run cannot see. Take it out of the config, or use Lightning or "
                "Accelerate."
            )
    notices.note_training()
    if ring.comm.members[ring.comm.rank] == 0:
        options = ["offload of frozen weights"] if config.offload.frozen else []
        say(start_line(config.ring, world, ring, [module], *options, _LACKS))
