"""Give the ring to a `DistributedDataParallel` that the program has made by itself.

The loop around it is out of our sight, so it gets nothing else.
"""

from functools import partial

from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._comm import Communicator, ProcessGroup, RingEngine, attach_ring, bypass_in
from lightning_rtx._config import RTXConfig, flatten, resolve_config
from lightning_rtx._errors import ConfigError
from lightning_rtx._health import Health, close_at_exit
from lightning_rtx._run import notices, obstacles
from lightning_rtx._session import World
from lightning_rtx._session.start_line import say, start_line

_LACKS = (
    "bare DDP. Its loop gets the ring alone: no agreed loss scale, no skipping of bad steps, no "
    "check of the batch size and no exact resume."
)
_NEED_THE_LOOP = ("ring.error_feedback", "ring.bucket_mb")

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
    world = World(group.size(), device=model.device)
    reducer.on_first_use = partial(_begin, config, world, _rings[group])


def _begin(config: RTXConfig, world: World, ring: RingEngine) -> None:
    """Until its first backward, the program might have brought a hook or a `Ring` of its own."""
    defaults = flatten(RTXConfig())
    for name, value in flatten(config).items():
        if value != defaults[name] and (name in _NEED_THE_LOOP or not name.startswith("ring.")):
            raise ConfigError(
                f"{name}={value!r} cannot act on a bare DistributedDataParallel, whose loop "
                "lightning-rtx run cannot see. Take it out of the config, or use Lightning or "
                "Accelerate."
            )
    notices.note_training()
    if ring.comm.members[ring.comm.rank] == 0:
        say(start_line(config.ring, world, ring, _LACKS))
