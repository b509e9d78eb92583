"""The data of an elastic run: its plan, its loader, and its position."""

import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, default_collate

from lightning_rtx._comm import Communicator, SingleRank
from lightning_rtx._config import RTXConfig, flatten
from lightning_rtx._config.storage import FORMAT, check_format
from lightning_rtx._data import loaders, orders, probe
from lightning_rtx._data.batch_check import BatchCheck
from lightning_rtx._data.deepspeed import check_scheduler
from lightning_rtx._data.planner import Planner
from lightning_rtx._data.position import Cursor
from lightning_rtx._data.sampler import ElasticSampler, UnevenSampler
from lightning_rtx._data.shares import Limits
from lightning_rtx._data.streams import Stream, has_state
from lightning_rtx._errors import ElasticityConfigError, ElasticityError

IteratorWrapper = Callable[[Callable[[], Iterable[Any]]], Iterator[Any]]
"""Makes one pass over a loader, given the function that begins the loader's own."""
_SHARDED = "each rank has a dataset of its own"


class ElasticData:
    """Holds the global batch. Every rank makes the same calls, and all raise or none does.

    Args:
        seed: The seed of the order if the loader has none. By default it is `seed_everything`'s.
        data_seed: A seed that the user has chosen for the order, and that overrides the loader's.
    """

    def __init__(
        self,
        config: RTXConfig,
        comm: Communicator,
        seed: int | None = None,
        data_seed: int | None = None,
    ) -> None:
        if config.gradient_merge.enable and not config.gradient_merge.avg:
            raise ElasticityConfigError(
                "gradient_merge.avg=False is not allowed with elasticity: a sum of micro-batches "
                "would change with the world size. Leave it true."
            )
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.config, self._comm, self._data_seed = config.elasticity, comm, data_seed
        self._rank, self._size = comm.rank, comm.size
        self._check_same(flatten(self.config))
        check_scheduler(self.config)
        self._planner = Planner.of(self.config)
        self._check_shares()
        self.plan = self._planner.plan(comm.size)
        self.runs_micro_batches = False
        """Whether the front end can run several as one batch."""
        self._is_backward_joint = False
        """Whether each backward is a collective, so that all ranks must run as many."""
        self.on_batch: Callable[[], None] = _nothing
        """It is called as a loop of the user's own gets a batch."""
        self._loader: DataLoader[Any] | None = None
        self.sampler: ElasticSampler | None = None
        """None while the order of the data is the user's."""
        self.cursor: Cursor | None = None
        """It follows a loop of the user's own, if the order is ours."""
        self.stream: Stream | None = None
        """It keeps the place if the order is the user's, and the loader has a state."""
        self.has_loader = False
        self.position = (0, 0)
        """An epoch, and the steps of it that are done."""
        self._seed: int = comm.broadcast_object(seed, 0)
        self._data: dict[str, Any] = {}
        """What a checkpoint must share with the loader."""
        self._resumed: dict[str, Any] = {}
        self.batch_check: BatchCheck | None = None
        """The front end passes each batch through it, if the loader does not state their size."""
        self._has_state = False
        self._place: tuple[tuple[int, int], Mapping[str, Any]] | None = None
        """A checkpoint's position, and this rank's state of the stream there."""

    def __getstate__(self) -> dict[str, Any]:
        outside_the_run = {"_comm": SingleRank(), "on_batch": _nothing}
        return vars(self) | outside_the_run | dict.fromkeys(("stream", "_loader", "batch_check"))

    def __str__(self) -> str:
        text = str(self.plan)
        if isinstance(self.sampler, UnevenSampler):
            items, per_item = self.sampler.initial.items, self.config.samples_per_item
            text += f", shares {' + '.join(str(count * per_item) for count in items)}"
            if self.config.shares == "auto":
                text += " at first"
        return f"{text}, recover_oom" if self.config.recover_oom else text

    def _check_shares(self) -> None:
        shares = self.config.shares
        if isinstance(shares, list) and len(shares) != self._size:
            raise ElasticityConfigError(
                f"elasticity.shares={shares} is not allowed on {self._size} rank(s): give one "
                "number for each rank, or 'auto'."
            )

    def check_stage(self, stage: int) -> None:
        self._is_backward_joint = stage >= 2
        if stage < 2:
            return
        refusal = (
            f"cannot be used with sharding.stage {stage}, in which the ranks wait for each other "
            "at every block, so that"
        )
        if self.config.shares == "auto":
            raise ElasticityConfigError(
                f"elasticity.shares='auto' {refusal} no rank's own speed can be timed. Use stage "
                "1. Or give the shares as a list."
            )
        if self.config.recover_oom:
            raise ElasticityConfigError(
                f"elasticity.recover_oom {refusal} one that is out of memory stops them all. Use "
                "stage 1."
            )

    def allow_grouped_micro_batches(self) -> None:
        """Note, before `adopt`, that the front end can run several micro-batches as one batch."""
        self.runs_micro_batches = not self._is_backward_joint

    def allow_more_micro_batches(self) -> None:
        """Note that the user's loop asks when to step, so a step's micro-batches may grow."""
        if isinstance(self.sampler, UnevenSampler) and not self.sampler.limits.can_grow:
            self.sampler.limits = replace(self.sampler.limits, can_grow=True)

    def expect_loader(self) -> None:
        """Take the next loader for the training loader, even if there has been one."""
        self.has_loader = False

    @staticmethod
    def is_stream(loader: object) -> bool:
        """Return whether the loader's dataset is iterable, or has no length."""
        return loaders.dataset_length(loader) is None

    @staticmethod
    def training_loader_among(found: Sequence[DataLoader[Any]]) -> DataLoader[Any]:
        """Return the first loader that shuffles, or else the first."""
        return next(filter(loaders.is_shuffled, found), found[0])

    def check_not_hand_set(self, name: str, value: int) -> None:
        if value != 1 and not self.config.ignore_non_elastic_batch_info:
            raise ElasticityConfigError(
                f"{name}={value} is not allowed with elasticity, which sets the accumulation for "
                "each world size. Remove it, or set elasticity.ignore_non_elastic_batch_info."
            )

    def check_scripts_own(self, name: str, value: int) -> None:
        """Check the accumulation that a loop of the user's own has named, against the final plan.

        Scripts count their steps and epochs by it, so they would end early or late with another.
        """
        needed = self.plan.accumulation_steps
        if value == needed:
            return
        text = (
            f"{name}={value} does not fit elasticity, whose plan is {self.plan}. A script that "
            f"counts its epochs by that value takes another number of steps than it means to. Give "
            f"{name}={needed}, or leave it out."
        )
        if not self.config.ignore_non_elastic_batch_info:
            raise ElasticityConfigError(text)
        if self._rank == 0:
            warnings.warn(text, stacklevel=1)

    def adopt(
        self, loader: Any, *, may_be_sharded: bool = False, sampler: Any = None
    ) -> DataLoader[Any] | None:
        """Finish the plan, and return a loader like the user's in our order, if one can be.

        With `may_be_sharded`, the ranks' datasets may be parts that the user has dealt out.
        `sampler` is the user's own, if the framework has put another in its place.
        """
        self.batch_check = None
        if sampler is not None:
            loader = loaders.with_sampler(loader, sampler)
        if obstacle := loaders.obstacle(loader) or self._obstacle_in_sampler(loader):
            self.accept(loader, obstacle)
            return None
        per_item, length = self.config.samples_per_item, len(loader.dataset)
        limits = self._limits_for(loader)
        if limits is None:
            self._plan_for(loader)
        micro = limits.sizes[self._rank] if limits else self.plan.micro_batch_size // per_item
        order = loaders.order_of(loader)
        digest, fault = 0, None
        seed = order.seed if self._data_seed is None else self._data_seed
        try:
            of_item, of_batch = probe.check_collation(loader, micro, per_item) if length else (0, 0)
            digest = of_item if limits else of_batch  # whose size may differ between the ranks
        except ElasticityConfigError as error:
            fault = error
        found = self._comm.all_gather_object((length, digest, seed, fault and str(fault)))
        lengths, digests, seeds, faults = zip(*found, strict=True)
        if any(faults):
            raise fault or ElasticityConfigError(next(filter(None, faults)))
        if may_be_sharded and len(set(zip(lengths, digests, strict=True))) > 1:
            self.accept(loader, _SHARDED)
            return None
        self._check_same({"the dataset's length": length})
        self._seed = self._resumed.get("seed", self._seed if seeds[0] is None else seeds[0])
        source, self.stream = loaders.own_sampler(loader), None
        make: Callable[..., ElasticSampler] = ElasticSampler
        if limits:
            given = None if self.config.shares == "auto" else self.config.shares
            make = partial(UnevenSampler, limits=limits, given=given, ahead=loaders.ahead(loader))
        self.sampler, self._loader = (
            make(
                length if source is None else len(source),
                self.plan.global_batch_size // per_item,
                micro,
                self._rank,
                self._size,
                order.shuffle,
                loaders.drops_last(loader),
                self._seed,
                source,
            ),
            loader,
        )
        if isinstance(self.sampler, UnevenSampler):
            self._plan_shares(self.sampler)
        if not self.sampler.steps:
            raise ElasticityConfigError(
                f"The dataset's {length} item(s) make no step of {self.plan.global_batch_size} "
                "samples. Lower the global batch, or turn drop_last off."
            )
        self._record_dataset(dataset_length=length, shuffle=order.shuffle)
        self.seek(self.position)
        self.cursor = Cursor(self, self.sampler)
        return loaders.with_batches(loader, self.sampler, micro)

    def _limits_for(self, loader: DataLoader[Any]) -> Limits | None:
        """With shares, each rank's loader says how large its micro-batches may be."""
        if not self.config.shares:
            return None
        per_item, own = self.config.samples_per_item, loaders.items_per_batch(loader)
        sizes = self._comm.all_gather_object(own or 1)
        listed = self.config.micro_batch_sizes
        if listed and own and per_item == 1:
            sizes = [max(listed) if len(set(sizes)) == 1 else min(n, max(listed)) for n in sizes]
        most = self.plan.global_batch_size // per_item
        is_free = self.runs_micro_batches
        return Limits(tuple(min(size, most) for size in sizes), is_free, is_free)

    def _plan_shares(self, sampler: UnevenSampler) -> None:
        first = sampler.initial
        counts = list(zip(first.items, first.micro_batches, strict=True))
        used = [math.ceil(items / count) for items, count in counts]
        largest = max(used if sampler.given else sampler.limits.sizes)
        self.plan = replace(
            self.plan,
            micro_batch_size=largest * self.config.samples_per_item,
            accumulation_steps=sampler.accumulation,
        )
        if any(items < count for items, count in counts) and self._rank == 0:
            warnings.warn(
                f"The shares {list(first.items)} need {sampler.accumulation} micro-batches on each "
                "rank, and a rank with fewer items spends the rest on repeated ones at weight 0. "
                "Give the ranks with large shares a larger batch size in their loaders.",
                stacklevel=1,
            )

    @property
    def is_run_in_parts(self) -> bool:
        """Whether a batch that the framework counts may be several micro-batches, on any rank."""
        sampler = self.sampler
        if self.config.recover_oom or not isinstance(sampler, UnevenSampler):
            return self.config.recover_oom
        may_differ = not sampler.given or len(set(sampler.initial.micro_batches)) > 1
        return self.runs_micro_batches and may_differ

    @property
    def first_micro_batch_size(self) -> int:
        """This rank's samples in a micro-batch, before any shares have moved."""
        if not isinstance(self.sampler, UnevenSampler):
            return self.plan.micro_batch_size
        items, count = (each[self._rank] for each in astuple(self.sampler.initial))
        return math.ceil(items / count) * self.config.samples_per_item

    @property
    def is_stacked(self) -> bool:
        """Whether to take a batch's first dimension for its samples where another would fit too."""
        return self._loader is None or self._loader.collate_fn is default_collate

    def read_again(self, index: int, parts: Sequence[range]) -> list[Any] | None:
        """Collate these parts of a micro-batch's samples anew, if it is known which they are."""
        sampler = self.sampler
        if (
            not sampler
            or sampler.order is None
            or not self._loader
            or self.config.samples_per_item > 1
        ):
            return None
        span = sampler.span(index)
        items = sampler.order[span.start : span.stop].tolist()
        return list(loaders.read(self._loader, [items[p.start : p.stop] for p in parts]))

    def _obstacle_in_sampler(self, loader: DataLoader[Any]) -> str | None:
        sampler = loaders.own_sampler(loader)
        mine = 0 if sampler is None else orders.digest(sampler, loader.dataset)
        digests = set(self._comm.all_gather_object(mine))
        if len(digests) == 1 and None not in digests:
            return None
        name = type(sampler).__name__
        return f"it has a sampler of its own, {name}, that depends on more than seed and epoch"

    def resize(self, loader: DataLoader[Any], reason: str) -> DataLoader[Any]:
        """Change only the batch size, for a front end that cannot weigh micro-batches."""
        if obstacle := loaders.obstacle(loader):
            self.accept(loader, obstacle)
            return loader
        self._refuse_shares(reason)
        self.batch_check = None
        self._plan_for(loader, equal=True)
        self._keep_order(loader, reason)
        micro = self.plan.micro_batch_size // self.config.samples_per_item
        probe.check_collation(loader, micro, self.config.samples_per_item)
        return loader if loader.batch_sampler is None else loaders.resized(loader, micro)

    def _plan_for(self, loader: DataLoader[Any], *, equal: bool = False) -> None:
        """Plan for a loader whose batch size we may change."""
        per_item, own = self.config.samples_per_item, loaders.items_per_batch(loader)
        self._check_same({"the loader's batch size (which elasticity.shares lets differ)": own})
        if per_item > 1 or own is None:
            self.plan = self._planner.plan(self._size, fixed=(own or 1) * per_item)
        else:
            self.plan = self._planner.plan(self._size, most=own, equal=equal)

    def accept(self, loader: Any, obstacle: str) -> None:
        """Hold the global batch with a loader that stays as it is."""
        reason = f"The training loader cannot be re-batched, since {obstacle}."
        self._refuse_shares(reason)
        per_item, own = self.config.samples_per_item, loaders.items_per_batch(loader)
        sizes = {
            size
            for theirs in self._comm.all_gather_object(probe.batch_sizes(loader))
            for size in theirs
        }
        if len(sizes) > 1:
            raise ElasticityConfigError(
                f"The training loader's batch sampler gives from {min(sizes)} to {max(sizes)} "
                "items a batch, so a step cannot hold the global batch of "
                f"{self.plan.global_batch_size}. Give batches of one size. Or turn elasticity off, "
                "and weigh each with num_items."
            )
        may_vary = own is None or loaders.has_own_batch_sampler(loader)
        own = sizes.pop() if sizes else own
        self._check_same({"the loader's batch size": own})
        fixed = (own or 1) * per_item if own or per_item > 1 else None
        self.plan = self._planner.plan(self._size, fixed=fixed)
        check = BatchCheck(self.plan, self._comm, is_unchecked=own is None)
        self.batch_check = check if may_vary else None
        self._keep_order(loader, reason, is_sharded=obstacle == _SHARDED)

    def _refuse_shares(self, reason: str) -> None:
        if self.config.shares:
            raise ElasticityConfigError(
                f"{reason} So elasticity.shares cannot be used, which gives each rank batches of "
                "its own size. Set it to null."
            )

    def _keep_order(self, loader: Any, reason: str, *, is_sharded: bool = False) -> None:
        """Go on with the user's order of the data, and say what that costs."""
        plan, self.sampler, self.cursor, self.stream = self.plan, None, None, None
        self._loader = None
        if plan.micro_batch_size * plan.accumulation_steps * self._size != plan.global_batch_size:
            raise ElasticityConfigError(
                f"{reason} So allow_uneven cannot be used, which needs {plan}. Choose a batch that "
                "splits evenly."
            )
        self._record_dataset(dataset_length=None if is_sharded else loaders.dataset_length(loader))
        self._has_state = has_state(loader) or has_state(getattr(loader, "dataset", None))
        resume = "a resume in mid-epoch"
        if self._has_state:
            resume += " on another world size"
        if self._rank == 0:
            warnings.warn(
                f"{reason} The run has {plan}, and keeps that global batch on resume. But a step's "
                f"samples may depend on the world size, {resume} may repeat or miss some, and an "
                "epoch's last batch may be padded or misweighted.",
                stacklevel=1,
            )

    def stream_wrapper(
        self, loader: Any, dataset: Any, per_batch: int = 1
    ) -> IteratorWrapper | None:
        """Keep the place in an accepted loader, if it has a state. Iterate through the result.

        `loader` is the one that reads `dataset` in the end, `per_batch` times for a micro-batch.
        """
        if self._has_state and self.sampler is None:
            self.stream = Stream(loader, dataset, self.plan.accumulation_steps * per_batch)
            self.seek(self.position)
        return self.stream.wrap_iterator if self.stream else None

    def checking_wrapper(self) -> IteratorWrapper | None:
        """Return what checks each batch of an accepted loader, if their size is not certain."""
        return self.batch_check.wrap_iterator if self.batch_check else None

    def begin_batch(self, batch: Any, *, is_first: bool) -> None:
        """Take a batch from a framework that runs the loop, and counts the steps by itself."""
        if self.batch_check:
            self.batch_check.check_batch(batch, is_first=is_first)
        if self.stream:
            self.stream.note_training(steps=0)

    def grouped(self, batches: Iterator[Any]) -> Iterator[tuple[int, list[Any]]]:
        """Yield the number of each batch that a framework counts, with its micro-batches."""
        sampler = self.sampler
        assert sampler is not None
        for number, first in enumerate(batches, sampler.first_step * sampler.accumulation):
            others = itertools.islice(batches, len(sampler.indices_of(number)) - 1)
            yield number, [first, *others]

    def indices_of(self, batch: int) -> Sequence[int]:
        """Return the micro-batches that run as the framework's batch of this number."""
        return self.sampler.indices_of(batch) if self.sampler else [batch]

    def relative_share(self, index: int | None) -> float:
        """Return how many times an even share this rank has in that micro-batch's step."""
        if self.sampler is None or index is None:
            return 1.0
        return self.sampler.relative_share(self.sampler.step_of(index))

    @property
    def has_stream_place(self) -> bool:
        """Whether a checkpoint has given the stream its place."""
        return self.stream is not None and self._place is not None

    def end_step(self) -> None:
        """Move the position by a step of a loop of the user's own."""
        if self.cursor and self.cursor.index is not None:
            self.cursor.end_step()
        elif self.stream:
            self.stream.note_training()
            self.position = self.stream.position

    def check_first_batch(self, loader: Any) -> None:
        """Check at setup a loader that does not state its batch size."""
        check = self.batch_check
        if check and check.is_unchecked and not self._has_state:  # which a look would move
            check.check_batch(next(iter(loader), None), is_first=True)

    @property
    def usual_weight(self) -> int:
        return self.plan.micro_batch_size if self.sampler else 1

    def samples_in(self, index: int) -> int | None:
        """The samples of this rank in the epoch's micro-batch `index`, if our sampler made it."""
        if self.sampler is None:
            return None
        return len(self.sampler.span(index)) * self.config.samples_per_item

    def set_position(self, position: tuple[int, int]) -> None:
        """Note how far a framework's loop has come. The pass under way goes on as it is."""
        self.position = position

    def seek(self, position: tuple[int, int]) -> None:
        """Make the sampler's next pass start there."""
        self.position = position
        if self.sampler is not None:
            self.sampler.epoch, self.sampler.start = position[0], position
        if self.stream is not None:
            saved_at, saved = self._place or (None, None)
            self.stream.seek(position, saved if saved_at == position else None)

    def state_dict(self, *, gathers: bool = True) -> dict[str, Any]:
        """With `gathers`, all ranks call this together, and rank 0 gets the streams of all."""
        epoch, step = self.position
        streams = {}
        if self.stream:
            mine = self.stream.state_at(self.position)
            ranks = self._comm.gather_object(mine) if gathers else None
            # Another rank's stream can still be read again up to its place.
            alone = [mine if r == self._rank else mine | {"state": None} for r in range(self._size)]
            streams = {"streams": ranks or alone}
        return streams | {
            "format": FORMAT,
            "global_batch_size": self.plan.global_batch_size,
            "world_size": self._size,
            "seed": self._seed,
            "epoch": epoch,
            "step": step,
            "data": self._data or self._resumed.get("data", {}),
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Resume, before or after the loader is known. None stands for a stock checkpoint."""
        if state is None:
            if self._rank == 0:
                warnings.warn(
                    "The checkpoint was saved without elasticity, so its global batch and its "
                    "place in the data cannot be checked against this run's.",
                    stacklevel=1,
                )
            return
        check_format("The checkpoint's elasticity state", state["format"], ElasticityError)
        _check_kept("global batch", state["global_batch_size"], self.plan.global_batch_size)
        self._resumed, self._seed = dict(state), state["seed"]
        if self._data:
            self._record_dataset(**self._data)
        if self.sampler is not None:
            self.sampler.seed = self._seed
        position, streams = (state["epoch"], state["step"]), state.get("streams", ())
        self._place = (position, streams[self._rank]) if len(streams) == self._size else None
        if streams and not self._place and self._rank == 0:
            warnings.warn(
                f"The checkpoint holds the training stream's place for {len(streams)} rank(s), and "
                f"this run has {self._size}. The stream starts again from its beginning.",
                stacklevel=1,
            )
        self.seek(position)

    def _record_dataset(self, **data: Any) -> None:
        saved = self._resumed.pop("data", {})  # a loader that is reloaded later may differ
        if data["dataset_length"] is not None:
            _check_kept("dataset length", saved.get("dataset_length"), data["dataset_length"])
        if self._resumed.get("step") and "shuffle" in data:
            _check_kept("setting of shuffle", saved.get("shuffle"), data["shuffle"])
        self._data, self.has_loader = data, True

    def _check_same(self, facts: Mapping[str, Any]) -> None:
        self._comm.require_same(facts, error=ElasticityConfigError)


def _nothing() -> None:
    pass


def _check_kept(name: str, saved: object, now: object) -> None:
    if saved is not None and saved != now:
        raise ElasticityConfigError(
            f"The checkpoint's {name} is {saved}, and this run's is {now}, so the run cannot go on "
            "where it stopped. Restore it, or load only the weights and start a new run."
        )
