"""Run one of Lightning's batches as several micro-batches, for shares and for `recover_oom`.

Ranks may then call `training_step` unequally often. Everything else that Lightning does for a batch
happens once, so that hooks, and the collectives in them and in `log`, stay in step.
"""

import contextlib
import itertools
import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_rtx._compat import Overrides
from lightning_rtx._compat import lightning_loops as loops
from lightning_rtx._frontends.lightning_loader import WrappedLoader
from lightning_rtx._frontends.trainer.precision import TrainerPrecision
from lightning_rtx._session import Batch, ElasticData, detached, merged, weighted_mean

_BATCH_HOOKS = "on_train_batch_start", "on_train_batch_end"
_UNSEEN = (
    "With these shares a rank needs more micro-batches in a step than Lightning counts batches, so "
    "training_step runs several times for one of them. {} sees only the last of those. Give the "
    "ranks with large shares a larger batch size in their loaders if it must see every sample."
)


class MicroBatchLoop:
    """Takes the place of the forward and the backward in the closure of automatic optimisation."""

    def __init__(self, trainer: Any, plugin: TrainerPrecision) -> None:
        self._trainer, self._plugin = trainer, plugin
        self._leading: dict[int, list[Any]] = {}
        """For a batch's number, the micro-batches that run before the one which Lightning has."""
        self._metrics: list[Metric] | None = None
        self._has_warned = False
        self._loop = trainer.fit_loop.epoch_loop.automatic_optimization

    def grouped(self, loader: Any, data: ElasticData) -> WrappedLoader:
        """Return a loader that gives as many batches as its length says, whatever the shares."""

        def wrap_iterator(start: Callable[[], Iterable[Any]]) -> Iterator[Any]:
            for number, (*leading, last) in data.grouped(iter(start())):
                self._leading[number] = leading
                yield last
                self._leading.pop(number - 1, None)

        self._leading.clear()
        return WrappedLoader(loader, wrap_iterator)

    def make_closure(
        self, original: Callable[..., Any], kwargs: Any, optimizer: Any, batch_idx: int
    ) -> Any:
        closure, data = original(kwargs, optimizer, batch_idx), self._plugin._session.data
        if not (data and data.is_run_in_parts):
            return closure
        zero_grad, backward = loops.zero_grad_fn(closure), loops.backward_fn(closure)
        if backward is None:  # StochasticWeightAveraging's epoch for BatchNorm
            return closure
        return type(closure)(partial(self._run, kwargs, batch_idx, zero_grad, backward))

    def _run(
        self,
        kwargs: Any,
        number: int,
        zero_grad: Callable[[], None] | None,
        backward: Callable[[Tensor], None],
    ) -> Any:
        trainer, plugin, session = self._trainer, self._plugin, self._plugin._session
        module, name, logs = trainer.lightning_module, next(iter(kwargs)), _Logs()
        assert session.data is not None
        has_announced = False

        def announce(loss: Tensor) -> None:
            nonlocal has_announced
            if not has_announced:
                has_announced = True
                plugin._call_before_backward(loss, module)

        def train(content: Any) -> dict[str, Any]:
            assert session.part is not None
            deferring = partial(logs.deferring, module, session.part.size)
            try:
                with deferring():
                    output = loops.training_step(self._loop)(OrderedDict(kwargs, **{name: content}))
            except torch.OutOfMemoryError:
                announce(torch.zeros((), requires_grad=True))  # the hook may hold a collective
                raise
            session.end_forward()
            announce(output.closure_loss)
            with deferring():
                backward(output.closure_loss)
            return detached(output.asdict())

        plugin._enter_batch()
        if zero_grad:
            zero_grad()
        contents = [*map(self._place, self._leading_of(number)), kwargs[name]]
        indices = session.data.indices_of(number)
        batches = [Batch(*each, train, self._place) for each in zip(contents, indices, strict=True)]
        states = self._metric_states() if session.data.config.recover_oom else []

        def begin() -> None:
            logs.clear()
            if has_announced:
                for metric, state in states:
                    vars(metric).update(_copied(state))

        is_last = not loops.should_accumulate(trainer.fit_loop)()
        results = session.run_batches(batches, closes_step=is_last, begin=begin, is_observed=False)
        logs.log_merged(module)
        loss = weighted_mean([r.value["loss"] for r in results], [r.weight for r in results])
        plugin._call_after_backward(loss, module)
        extra = merged([result for result in results if result.part.index == indices[-1]])
        del extra["loss"]
        return self._loop.output_result_cls(loss, extra=extra)

    def _leading_of(self, number: int) -> list[Any]:
        leading = self._leading.get(number, [])
        if leading and not self._has_warned:
            self._has_warned = True
            for owner, hook in itertools.product(
                (self._trainer.lightning_module, *self._trainer.callbacks), _BATCH_HOOKS
            ):
                package = getattr(getattr(owner, hook), "__module__", "").partition(".")[0]
                if package not in ("lightning", "pytorch_lightning", "lightning_rtx"):
                    warnings.warn(_UNSEEN.format(f"{type(owner).__name__}.{hook}"), stacklevel=1)
        return leading

    def _place(self, batch: Any) -> Any:
        return loops.place_batch(self._trainer, batch)

    def _metric_states(self) -> list[tuple[Metric, dict[str, Any]]]:
        if self._metrics is None:
            modules = self._trainer.lightning_module.modules()
            self._metrics = [module for module in modules if isinstance(module, Metric)]
        return [(metric, _copied(metric.metric_state)) for metric in self._metrics]


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return {name: v.clone() if isinstance(v, Tensor) else list(v) for name, v in state.items()}


class _Call(NamedTuple):
    value: Any
    samples: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Logs:
    """Collects the calls of `log` from a batch's micro-batches, and then makes each once."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, str, int], list[_Call]] = defaultdict(list)

    def clear(self) -> None:
        self._calls.clear()

    @contextlib.contextmanager
    def deferring(self, module: Any, samples: int) -> Iterator[None]:
        repeats: Counter[str] = Counter()

        def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            repeats[name] += 1
            kept = value.detach().clone() if isinstance(value, Tensor) else value
            key = loops.current_hook(module), name, repeats[name]
            self._calls[key].append(_Call(kept, kwargs.get("batch_size") or samples, args, kwargs))

        with contextlib.closing(Overrides()) as overrides:
            overrides.set(module, "log", log)
            yield

    def log_merged(self, module: Any) -> None:
        outer = loops.current_hook(module)
        for (hook, name, _), calls in self._calls.items():
            value, _, args, kwargs = calls[-1]
            if len(calls) > 1 and isinstance(value, Tensor | float | int):
                sizes = [call.samples for call in calls]
                value = _reduced([call.value for call in calls], sizes, kwargs.get("reduce_fx"))
                kwargs = kwargs | {"batch_size": sum(sizes)}
            loops.current_hook.set(module, hook)
            module.log(name, value, *args, **kwargs)
        loops.current_hook.set(module, outer)
        self.clear()


def _reduced(values: list[Any], sizes: list[int], reduce_fx: Any) -> Any:
    known: dict[str, Any] = {"sum": sum, "max": max, "min": min}
    name = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
    return known[name](values) if name in known else weighted_mean(values, sizes)
