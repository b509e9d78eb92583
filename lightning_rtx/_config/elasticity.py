"""The `elasticity` section."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
)

from lightning_rtx._config.model import Count, NonNegative, Positive, Settings, one_of
from lightning_rtx._errors import ElasticityConfigError

MAX_BATCH = 20_000_000
"""The largest batch or cap, since the planner's search takes time and memory in proportion."""


def _known_version(version: float) -> float:
    if version not in (0.1, 0.2):
        raise ValueError("Input should be null, 0.1 or 0.2")
    return version


def _no_model_parallelism(size: int) -> int:
    if size > 1:
        raise ValueError("Input should be 1, since only data parallelism is supported")
    return size


_SHARES_CHOICES = "null, 'auto', or a list with a positive number for each rank, such as [3, 1]"
_Size = Annotated[Count, Field(le=MAX_BATCH)]
_Shares = Annotated[list[Positive], Field(min_length=1, max_length=10_000)] | Literal["auto"] | None


class ElasticityConfig(Settings):
    """One global batch on any number of cards."""

    prefix = "elasticity."
    error = ElasticityConfigError

    enabled: bool = False
    """Turns the section on."""
    global_batch_size: _Size | None = None
    """The samples in a step, on every world size. Give this or `max_train_batch_size`."""
    max_train_batch_size: _Size | None = None
    """The planner picks the batch up to this cap that fits the most world sizes."""
    micro_batch_sizes: Annotated[list[_Size], Field(min_length=1, max_length=1000)] | None = None
    """Allowed sizes on a card. Needed with the cap. Null means any up to the loader's own."""
    min_gpus: _Size = 1
    """The smallest world size to plan for and to accept."""
    max_gpus: _Size = 10000
    """The largest world size to plan for and to accept."""
    samples_per_item: _Size = 1
    """For a dataset of ready-made batches: the samples in each. The loader's batch size is kept."""
    allow_uneven: bool = False
    """Accept a world size that does not divide `global_batch_size`. Ranks take unequal shares."""
    shares: Annotated[_Shares, one_of(_SHARES_CHOICES)] = None
    """Each rank's relative share of a step's samples. `auto` follows their speeds. Null is even."""
    recover_oom: bool = False
    """On running out of memory, run the step again in smaller micro-batches."""
    version: Annotated[Positive, AfterValidator(_known_version)] | None = None
    """Null searches all batches up to the cap. 0.1 and 0.2 give DeepSpeed's answers."""
    prefer_larger_batch: bool = True
    """Of batches that fit equally many world sizes, pick the largest. False picks the smallest."""
    num_gpus_per_node: _Size = 1
    """World sizes are multiples of this. Version 0.1 ignores it, as DeepSpeed does."""
    model_parallel_size: Annotated[Count, AfterValidator(_no_model_parallelism)] = 1
    """DeepSpeed's degree of model parallelism. Only 1 is allowed."""
    min_time: NonNegative = 0
    """Minutes to run before a cluster scheduler rescales the job. A hint that `plan` shows."""
    ignore_non_elastic_batch_info: bool = False
    """Override a hand-set accumulation or batch setting, where false refuses it."""

    def _check(self) -> None:
        batch, cap = self.global_batch_size, self.max_train_batch_size
        if (batch is None) == (cap is None):
            raise self.error(
                f"elasticity.global_batch_size={batch} with elasticity.max_train_batch_size={cap} "
                "is not allowed: give exactly one of them."
            )
        if cap is not None and self.micro_batch_sizes is None:
            raise self.error(
                "elasticity.micro_batch_sizes=None is not allowed with max_train_batch_size: give "
                "the sizes that fit on a card, such as [8, 16]."
            )
        if cap is not None and self.allow_uneven:
            raise self.error(
                "elasticity.allow_uneven=True is not allowed with max_train_batch_size, which "
                "picks a batch that splits evenly. Give global_batch_size."
            )
        if self.min_gpus > self.max_gpus:
            raise self.error(
                f"elasticity.min_gpus={self.min_gpus} is not allowed: it must be at most "
                f"elasticity.max_gpus, which is {self.max_gpus}."
            )
        if batch is not None and batch % self.samples_per_item:
            raise self.error(
                f"elasticity.global_batch_size={batch} is not allowed: it must be a multiple of "
                f"elasticity.samples_per_item, which is {self.samples_per_item}."
            )
