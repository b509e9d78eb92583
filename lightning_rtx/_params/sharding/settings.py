"""The sharding section, checked against the world and the other sections."""

import warnings

from lightning_rtx._config import RTXConfig
from lightning_rtx._errors import ConfigError


def degree_of(config: RTXConfig, world_size: int) -> int:
    return min(config.sharding.degree, world_size) if config.sharding.enable else 1


def stage_of(config: RTXConfig, world_size: int) -> int:
    """0 where nothing is sharded."""
    return config.sharding.stage if degree_of(config, world_size) > 1 else 0


def hierarchy_size(config: RTXConfig, world_size: int, machine_size: int) -> int:
    """How many ranks reduce among themselves first. Without a hierarchy, all."""
    sharding = config.sharding
    is_hierarchical = sharding.enable and sharding.enable_hierarchical_comm and machine_size > 1
    return machine_size if is_hierarchical else world_size


def check(config: RTXConfig, world_size: int, machine_size: int) -> None:
    sharding, ring = config.sharding, config.ring
    if sharding.enable_tuning and not (sharding.enable and config.tuning.enable):
        raise ConfigError(
            "sharding.enable_tuning needs sharding.enable and tuning.enable. Set both, or drop it."
        )
    degree, stage = degree_of(config, world_size), stage_of(config, world_size)
    if world_size % degree:
        fitting = [str(size) for size in range(1, world_size + 1) if not world_size % size]
        raise ConfigError(
            f"sharding.degree={sharding.degree} does not divide {world_size} ranks into equal "
            f"groups. Use one of {', '.join(fitting)}."
        )
    local_size = hierarchy_size(config, world_size, machine_size)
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
        if ring.error_feedback:
            raise ConfigError(
                f"ring.error_feedback cannot be used with {setting}: it needs every rank to "
                "reduce the whole gradient, and to keep its residual. Turn one of them off."
            )
    if stage > 1 and sharding.partition_algor != "greedy_even" and not sharding.enable_tuning:
        warnings.warn(
            f"sharding.partition_algor acts in stage 1. Stage {stage} cuts every parameter evenly.",
            stacklevel=1,
        )
