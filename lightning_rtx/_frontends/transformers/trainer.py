"""The transformers `Trainer`. It accumulates, divides the loss and counts its steps by itself."""

import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import GradientAccumulationPlugin
from torch import Tensor
from transformers import Trainer
from transformers.trainer_utils import has_length

from lightning_rtx._compat import Overrides, require_version
from lightning_rtx._compat import transformers as private
from lightning_rtx._config import ConfigSource, accumulation_for, resolve_config
from lightning_rtx._errors import ConfigError, ElasticityConfigError
from lightning_rtx._frontends.accelerate.accelerator import (
    FLAG,
    RTXAccelerator,
    check_no_other_engine,
)
from lightning_rtx._frontends.accelerate.loader import ElasticShard
from lightning_rtx._frontends.transformers.checkpoints import Checkpoints
from lightning_rtx._session import Batch, Cursor, MicroBatch, check_static_graph, merged

_IGNORED_LABEL = -100
_NO = ("no", False)
_TOKENS_UNCOUNTED = (
    "With these shares a rank runs several micro-batches as one of the Trainer's batches, and "
    "num_input_tokens_seen counts only the last of them."
)


class _Accelerator(RTXAccelerator):
    """An `RTXAccelerator` that leaves the accumulation to the Trainer's arguments."""

    def __init__(self, args: Any, **kwargs: Any) -> None:
        self._args, self._seed = args, args.seed
        self.is_share = False
        """The loss is the micro-batch's share of one that is normalised over the whole step."""
        self.is_training_loader = False
        super().__init__(**kwargs)

    def _accumulation_among(self, given: Mapping[str, Any]) -> None:
        return None

    def _set_accumulation(self, steps: int) -> None:
        if self._session.data and self._session.data.has_loader:
            check_static_graph(self.ddp_handler and self.ddp_handler.static_graph, steps)
            setattr(self._args, FLAG, steps)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        self._training_loader = data_loader if self.is_training_loader else self
        prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        if isinstance(prepared, ElasticShard):
            prepared.sets_sync = False
        return prepared

    def _micro_batch(self, num_items: Any) -> MicroBatch:
        micro_batch = self._session.micro_batch(num_items, closes_step=self.sync_gradients)
        if not (self.is_share and self.plan and micro_batch.samples is not None):
            return replace(micro_batch, fraction=1) if self.is_share else micro_batch
        samples = self.plan.micro_batch_size if micro_batch.samples else 0  # all shares weigh alike
        return replace(micro_batch, samples=samples, reduction="shares")


class RTXTrainer(Checkpoints):
    """A `Trainer` with the ring, guarded steps and elasticity.

    It is also a mixin for the Trainer's subclasses: `class Mine(RTXTrainer, Seq2SeqTrainer)`.

    Args:
        rtx: An `RTXConfig`, a mapping or a path. With none, the file named by
            `LIGHTNING_RTX_CONFIG` is read, else the defaults apply.
    """

    __module__ = "lightning_rtx.transformers"

    def __init__(self, *args: Any, rtx: ConfigSource = None, **kwargs: Any) -> None:
        self._rtx_set_up(rtx)
        super().__init__(*args, **kwargs)

    def _rtx_set_up(self, config: ConfigSource) -> None:
        require_version("transformers", "4.57", "RTXTrainer")
        self._rtx = resolve_config(config)
        self._rtx_window: deque[int] = deque()
        """Our sampler's micro-batches that the Trainer has drawn and not yet run."""
        self._rtx_groups: deque[list[tuple[Any, int]]] = deque()
        """With shares, the micro-batches and their indices that each drawn batch stands for."""
        self._rtx_overrides = Overrides()
        self._rtx_has_accumulation = self._rtx_is_drawing = False
        self._rtx_unstarted: Any = None
        self._rtx_resumed: tuple[object, Iterator[Any]] | None = None
        """An iterator of the Trainer's, and ours that stands in for it."""

    def _take_over(self, config: ConfigSource) -> None:
        """Add ours to a Trainer that was given this class just after it made its accelerator."""
        self._rtx_set_up(config)
        self._check_settings()
        self._replace_accelerator()

    def create_accelerator_and_postprocess(self) -> None:
        self._check_settings()
        super().create_accelerator_and_postprocess()
        self._replace_accelerator()

    def _check_settings(self) -> None:
        args, config = self.args, self._rtx
        engines = {"deepspeed_plugin": args.deepspeed, "fsdp_plugin": args.fsdp}
        check_no_other_engine(engines | {"parallelism_config": args.parallelism_config})
        if config.gradient_merge.enable and not config.gradient_merge.avg:
            raise ConfigError(
                "gradient_merge.avg=False is not allowed with RTXTrainer, since transformers "
                "divides the loss itself."
            )
        if config.tuning.enable:
            raise ConfigError(
                "tuning cannot be used with RTXTrainer, since transformers wraps the model itself. "
                "Use RTXAccelerator, or turn the section off."
            )

    @private.move_model.override
    def _move_unless_sharded(self, model: Any, *args: Any, **kwargs: Any) -> None:
        self._rtx_session.offload_frozen(model)
        if self._rtx_session.sharding_stage < 3:
            private.move_model(super())(model, *args, **kwargs)

    def _replace_accelerator(self) -> None:
        args, stock = self.args, self.accelerator
        if args.device.type == "cpu":  # older versions say "cpu:0", to which nothing can be loaded
            private.arguments_device.set(args, torch.device("cpu"))
        self.accelerator: Any = _Accelerator(
            args,
            rtx=self._rtx,
            dataloader_config=stock.dataloader_config,
            gradient_accumulation_plugin=GradientAccumulationPlugin(
                **stock.gradient_state.plugin_kwargs | {"num_steps": 1}
            ),
            kwargs_handlers=[stock.ddp_handler] if stock.ddp_handler else None,
        )
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=args.eval_use_gather_object
        )
        if not self._rtx_has_accumulation:  # a search of hyperparameters calls this again
            self._rtx_has_accumulation = True
            self._check_accumulation()

    def _check_accumulation(self) -> None:
        steps = accumulation_for(getattr(self.args, FLAG), FLAG, self._rtx.gradient_merge)
        setattr(self.args, FLAG, steps)
        if data := self._rtx_session.data:
            data.check_not_hand_set(FLAG, steps)
            if self.args.ignore_data_skip:
                raise ElasticityConfigError(
                    "ignore_data_skip=True is not allowed with elasticity, which resumes at the "
                    "right sample without reading the earlier ones. Turn it off."
                )

    def get_train_dataloader(self) -> Any:
        self.accelerator.is_training_loader = True
        if data := self._rtx_session.data:
            data.expect_loader()
            data.allow_grouped_micro_batches()
        try:
            loader = super().get_train_dataloader()
        finally:
            self.accelerator.is_training_loader = False
        self._rtx_overrides.close()
        if data and data.is_run_in_parts:  # round a subclass's own method too
            self._rtx_overrides.put(self, "training_step", self._run_micro_batches)
        is_ours = isinstance(loader, ElasticShard) or loader is self.accelerator._stream_loader
        if is_ours and not hasattr(Trainer, "get_resumed_dataloader"):
            self._rtx_unstarted = loader
        return loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        data = self._rtx_session.data
        if data and data.has_stream_place:
            if not has_length(dataloader):  # the Trainer then counts its epochs from 0 again
                dataloader.iteration = data.position[0]
                vars(dataloader)["set_epoch"] = partial(_keep_own_epoch, dataloader)
            return dataloader
        if not (data and isinstance(dataloader, ElasticShard)):
            return super().get_resumed_dataloader(dataloader, num_batches)
        data.seek(divmod(self.state.global_step, dataloader.cursor.steps_per_epoch))
        return dataloader

    def get_total_train_batch_size(self, args: Any) -> int:
        plan = self.accelerator.plan
        return plan.global_batch_size if plan else super().get_total_train_batch_size(args)

    @private.count_items.override
    def _count_real_items(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The Trainer has just drawn a step's micro-batches. A filler's tokens must not count."""
        data, cursor = self._rtx_session.data, self._rtx_session.cursor
        if self._rtx_is_drawing and batch_samples and data and cursor and cursor.index is not None:
            self._rtx_window = deque(cursor.window)
            batch_samples = [
                batch if data.samples_in(index) else _without_labels(batch)
                for index, batch in zip(self._rtx_window, batch_samples, strict=True)
            ]
        return private.count_items(super())(batch_samples, device)

    def get_batch_samples(
        self, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any
    ) -> Any:
        data, iterator = self._rtx_session.data, self._resumed(epoch_iterator)
        cursor = self._rtx_session.cursor if data and data.is_run_in_parts else None
        if cursor and (first := list(itertools.islice(iterator, 1))):
            iterator, num_batches = itertools.chain(first, iterator), len(cursor.window)
        self._rtx_is_drawing = True
        try:
            batches, count = super().get_batch_samples(iterator, num_batches, *args, **kwargs)
        finally:
            self._rtx_is_drawing = False
        return (self._grouped(batches, cursor) if cursor and batches else batches), count

    def _grouped(self, batches: list[Any], cursor: Cursor) -> list[Any]:
        """Give the Trainer as many batches as it counts on. Each stands for some micro-batches."""
        drawn = dict(zip(cursor.window, batches, strict=True))
        self._rtx_groups = deque([(drawn[i], i) for i in group] for group in cursor.groups)
        self._rtx_window.clear()
        if (
            len(self._rtx_groups) < len(batches)
            and self.args.include_num_input_tokens_seen not in _NO
        ):
            warnings.warn(_TOKENS_UNCOUNTED, stacklevel=1)
        return [group[-1][0] for group in self._rtx_groups]

    def _run_micro_batches(
        self, step: Callable[..., Tensor], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        session, accelerator = self._rtx_session, self.accelerator
        *leading, (_, index) = self._rtx_groups.popleft() if self._rtx_groups else [(None, None)]
        if session.cursor:
            session.cursor.move_to(index)
        self.current_flos += sum(float(self.floating_point_ops(batch)) for batch, _ in leading)

        def train(part: Any) -> Tensor:
            return step(model, part, *args, **kwargs).detach()

        batches = [Batch(batch, i, train, _same) for batch, i in (*leading, (inputs, index))]
        results = session.run_batches(batches, closes_step=accelerator.sync_gradients)
        return sum(result.value for result in results) if accelerator.is_share else merged(results)

    def _resumed(self, iterator: Any) -> Any:
        """A Trainer from before `get_resumed_dataloader` skips batches in a copy of our loader."""
        loader, self._rtx_unstarted = self._rtx_unstarted, None
        data = self._rtx_session.data
        if loader is not None and data and data.has_stream_place:
            self.get_resumed_dataloader(loader, 0).set_epoch(loader.iteration)
            self._rtx_resumed = iterator, iter(loader)
        elif (
            isinstance(loader, ElasticShard)
            and self.state.global_step % loader.cursor.steps_per_epoch
        ):
            self.get_resumed_dataloader(loader, 0).cursor.rewind()
            left = loader.cursor.batches_left
            # It may ask for more than is left, which would end our pass before the last step.
            self._rtx_resumed = (
                iterator,
                itertools.islice(loader, None if data and data.is_run_in_parts else left),
            )
        theirs, ours = self._rtx_resumed or (None, None)
        return ours if iterator is theirs else iterator

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        session = self._rtx_session
        data, cursor, part = session.data, session.cursor, session.part
        is_counted = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        is_scaled = (is_counted or self.compute_loss_func) if is_scaled is None else is_scaled
        self.accelerator.is_share = bool(is_scaled)
        if cursor and self._rtx_window:
            cursor.move_to(self._rtx_window.popleft())
        loss = super().training_step(model, inputs, num_items_in_batch)
        if data is None or cursor is None or cursor.index is None:
            return loss
        if is_scaled:
            return loss if (part.samples if part else data.samples_in(cursor.index)) else loss * 0
        # The Trainer logs the mean over the ranks.
        return loss * data.relative_share(cursor.index)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self._rtx_session.metrics)
        super().log(logs, *args, **kwargs)


def _same(batch: Any) -> Any:
    return batch


def _keep_own_epoch(loader: Any, _: int) -> None:
    """Pass on the loader's own count of its passes, in the place of the Trainer's."""
    type(loader).set_epoch(loader, loader.iteration)


def _without_labels(batch: Any) -> dict[str, Any]:
    return {
        name: torch.full_like(value, _IGNORED_LABEL)
        if name in ("labels", "shift_labels")
        else value
        for name, value in batch.items()
    }
