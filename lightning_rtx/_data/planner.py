"""Split a global batch into ranks, micro-batches and accumulation. Pure."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_rtx._config import ElasticityConfig, check
from lightning_rtx._data import search
from lightning_rtx._errors import ElasticityConfigError, ElasticityIncompatibleWorldSize, plural

_SIZES_SHOWN = 24


@dataclass(frozen=True)
class BatchPlan:
    """How one step's samples are dealt out."""

    global_batch_size: int
    micro_batch_size: int
    """The samples in one forward on one rank. If the micro-batches differ, the most."""
    accumulation_steps: int
    world_size: int
    valid_world_sizes: list[int]

    def __str__(self) -> str:
        return (
            f"global batch {self.global_batch_size} as {self.world_size} x {micro_batch_text(self)}"
            f" x {self.accumulation_steps} (ranks x micro batch x accumulation)"
        )


def micro_batch_text(plan: BatchPlan) -> str:
    dealt = plan.world_size * plan.micro_batch_size * plan.accumulation_steps
    is_even = dealt == plan.global_batch_size
    return str(plan.micro_batch_size) if is_even else f"up to {plan.micro_batch_size}"


@dataclass(frozen=True)
class Planner:
    """The global batch that a config stands for, and its plan for each world size."""

    config: ElasticityConfig
    batch: int
    sizes: range
    """The world sizes that the config admits, whether or not the batch fits them."""

    @classmethod
    def of(cls, config: ElasticityConfig) -> "Planner":
        check(config)
        node = 1 if config.version == 0.1 else config.num_gpus_per_node
        sizes = range(math.ceil(config.min_gpus / node) * node, config.max_gpus + 1, node)
        cap, micros = config.max_train_batch_size, tuple(config.micro_batch_sizes or ())
        if cap is None:
            assert config.global_batch_size is not None
            planner = cls(config, config.global_batch_size, sizes)
        elif config.version is None:
            batch = search.exhaustive(cap, micros, sizes, config.prefer_larger_batch)
            planner = cls(config, batch, sizes)
        else:
            planner = cls._as_deepspeed(config, cap, micros, node)
        if not planner.valid_sizes():
            wanted = f"a batch up to {cap}" if cap else f"global_batch_size={planner.batch}"
            raise ElasticityConfigError(
                f"No world size from min_gpus={config.min_gpus} to max_gpus={config.max_gpus}, in "
                f"nodes of {node}, fits {wanted} with micro_batch_sizes="
                f"{config.micro_batch_sizes}. Change one of these."
            )
        return planner

    @classmethod
    def _as_deepspeed(
        cls, config: ElasticityConfig, cap: int, micros: Sequence[int], node: int
    ) -> "Planner":
        """Version 0.2 plans for whole nodes, each as if it were one card."""
        if max(micros) > cap // node:
            raise ElasticityConfigError(
                f"elasticity.micro_batch_sizes={list(micros)} is not allowed with version "
                f"{config.version}: none may pass {cap // node}, the cap for one card of a node."
            )
        nodes = range(max(config.min_gpus // node, 1), config.max_gpus // node + 1)
        batch = node * search.deepspeed(cap // node, micros, nodes, config.prefer_larger_batch)
        if batch > cap:
            warnings.warn(
                f"Elasticity version {config.version} picks a batch of {batch}, as DeepSpeed does, "
                f"which is over max_train_batch_size={cap}. Set version to null to stay within it.",
                stacklevel=1,
            )
        return cls(config, batch, range(nodes.start * node, nodes.stop * node, node))

    def valid_sizes(self, micros: Sequence[int] | None = None) -> list[int]:
        if self.config.allow_uneven or self.config.shares:
            items = self.batch // self.config.samples_per_item
            return list(range(self.sizes.start, min(self.sizes.stop, items + 1), self.sizes.step))
        return search.fitting_sizes(self.batch, micros or self._micros(), self.sizes)

    def plan(
        self,
        world_size: int,
        *,
        most: int | None = None,
        fixed: int | None = None,
        equal: bool = False,
    ) -> BatchPlan:
        """Cut a rank's share into the fewest micro-batches of an allowed size.

        Args:
            most: The loader's batch size in samples. It is the limit if the config lists no sizes.
            fixed: The same for a loader that cannot be re-batched, and so the only size.
            equal: Take more micro-batches rather than let their sizes differ by an item.
        """
        allowed = self.config.micro_batch_sizes
        if fixed and allowed and fixed not in allowed:
            raise ElasticityConfigError(
                f"The loader gives {fixed} samples a batch and cannot be re-batched, but "
                f"elasticity.micro_batch_sizes is {allowed}. Make them agree."
            )
        micros = [fixed] if fixed else self._micros()
        valid = self.valid_sizes(micros)
        if world_size not in valid:
            raise ElasticityIncompatibleWorldSize(self._misfit(world_size, micros, valid, fixed))
        share, rest = math.ceil(self.batch / world_size), self.batch % world_size
        if not (fixed or allowed):
            per_item = self.config.samples_per_item
            items, limit = math.ceil(share / per_item), max((most or self.batch) // per_item, 1)
            size = math.ceil(items / math.ceil(items / limit))
            if equal and not rest:
                size = max(search.fitting_sizes(items, [1], range(1, limit + 1)))
            micros = [size * per_item]
        even = [micro for micro in micros if not rest and share % micro == 0]
        steps = math.ceil(share / max(even or micros))
        micro = max(even) if even else min(micro for micro in micros if micro * steps >= share)
        return BatchPlan(self.batch, micro, steps, world_size, valid)

    def _micros(self) -> list[int]:
        return self.config.micro_batch_sizes or [self.config.samples_per_item]

    def _misfit(self, size: int, micros: list[int], valid: list[int], fixed: int | None) -> str:
        text = f"Global batch {self.batch} cannot be split over {size} {plural('rank', size)}"
        if fixed:
            text += f" in the loader's batches of {fixed}"
        elif micros != [1]:
            text += f" in micro batches of {_listed(micros)}"
        text += f". It fits {_listed(valid)} ranks" if valid else ". It fits no world size"
        if size not in self.sizes:
            return (
                f"{text}, within min_gpus={self.config.min_gpus}, max_gpus={self.config.max_gpus} "
                f"and num_gpus_per_node={self.config.num_gpus_per_node}."
            )
        below = max(self.batch // (size * micro) * size * micro for micro in micros)
        above = min((self.batch // (size * micro) + 1) * size * micro for micro in micros)
        nearest = f"batches are {below} and {above}" if below else f"batch is {above}"
        can_be_uneven = self.config.global_batch_size and not self.config.allow_uneven
        text += f"; on {size}, the nearest {nearest}."
        if can_be_uneven and size <= self.batch:
            text += " Or set allow_uneven=True."
        return text


def _listed(numbers: Sequence[int]) -> str:
    words = [str(number) for number in numbers]
    if len(words) > _SIZES_SHOWN:
        words[_SIZES_SHOWN - 2 : -1] = ["..."]
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"
