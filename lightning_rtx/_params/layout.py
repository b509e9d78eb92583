"""The sharding section, checked against the world and the other sections."""

import warnings
from dataclasses import dataclass

from lightning_rtx._config import RTXConfig, check
from lightning_rtx._errors import ConfigError


@dataclass(frozen=True)
class ShardingLayout:
    """How a run's ranks divide the training state among them."""

    stage: int
    """The ZeRO stage, or 0 where nothing is sharded."""
    degree: int
    """How many ranks hold one copy of what is sharded."""
    local_size: int
    """How many ranks reduce among themselves first. Without a hierarchy, all do."""

    @staticmethod
    def of(config: RTXConfig, world_size: int, machine_size: int) -> "ShardingLayout":
        """The layout that a config asks for. Raises if it does not fit the world."""
        sharding = config.sharding
        check(sharding)
        degree = min(sharding.degree, world_size) if sharding.enable else 1
        is_hierarchical = sharding.enable and sharding.enable_hierarchical_comm and machine_size > 1
        layout = ShardingLayout(
            stage=sharding.stage if degree > 1 else 0,
            degree=degree,
            local_size=machine_size if is_hierarchical else world_size,
        )
        _check(layout, config, world_size, machine_size)
        return layout


def _check(layout: ShardingLayout, config: RTXConfig, world_size: int, machine_size: int) -> None:
    stage, degree, local_size = layout.stage, layout.degree, layout.local_size
    sharding, ring = config.sharding, config.ring
    if sharding.enable_tuning and not (sharding.enable and config.tuning.enable):
        raise ConfigError(
            "sharding.enable_tuning needs sharding.enable and tuning.enable. Set both, or drop it."
        )
    if world_size % degree:
        fitting = [str(size) for size in range(1, world_size + 1) if not world_size % size]
        raise ConfigError(
            f"sharding.degree={sharding.degree} does not divide {world_size} ranks into equal "
            f"groups. Use one of {', '.join(fitting)}."
        )
    if world_size % local_size or (stage > 1 and max(local_size, degree) % min(local_size, degree)):
        raise ConfigError(
            f"sharding.enable_hierarchical_comm cannot be used with {machine_size} of {world_size} "
            f"ranks on a machine and sharding.degree={degree}. Give all machines as many ranks, "
            "and choose a degree that divides that number or is a multiple of it."
        )
    if stage > 1 or local_size < world_size:
        setting = f"sharding.stage={stage}" if stage > 1 else "sharding.enable_hierarchical_comm"
        if not ring.enable:
            raise ConfigError(
                f"ring.enable=False cannot be used with {setting}, whose gradients only the ring "
                "can carry. For exact ones, set ring.compression to 'none'."
            )
    if ring.has_feedback and stage > 1 and degree < local_size < world_size:
        raise ConfigError(
            f"Error feedback cannot be used with sharding.degree={degree} and enable_hierarchical_"
            "comm, where several ranks of a machine send the same rows to the others. Raise the "
            f"degree to {local_size}, or set ring.error_feedback to false."
        )
    if sharding.enable and (sharding.stage, sharding.param_compression) == (3, "int4"):
        raise ConfigError(
            "sharding.param_compression='int4' cannot be used with sharding.stage=3, which sends "
            "the weights themselves and not their changes. Use 'int8', or stage 2."
        )
    if stage > 1 and sharding.partition_algor != "greedy_even" and not sharding.enable_tuning:
        warnings.warn(
            f"sharding.partition_algor acts in stage 1. Stage {stage} cuts every parameter evenly.",
            stacklevel=1,
        )
