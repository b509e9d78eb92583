"""A ring that the script uses by itself: on DDP models that it has made, and on other tensors."""

import weakref
from collections.abc import Iterable, Sequence
from functools import partial

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._comm import RingEngine, TensorReducer, attach_ring
from lightning_rtx._config import RTXConfig, flatten
from lightning_rtx._errors import ConfigError
from lightning_rtx._report.ring_report import RingReport, report_on_ring
from lightning_rtx._session.backward import BackwardPasses
from lightning_rtx._session.models import Models

_NO_SCALER = (
    "local_steps needs to know when the optimizer steps. Step through LossScaler(ring=ring), with "
    "enable=False outside fp16."
)


class PlainDDP:
    """Tells each scaler that was given the ring of the models that are attached to it.

    Under local steps, `shared` holds those models for all scalers. Otherwise each has its own.
    """

    def __init__(self, engine: RingEngine, config: RTXConfig, shared: Models | None) -> None:
        self.engine, self.shared, self._config = engine, shared, config
        self._report: weakref.ref[RingReport] | None = None
        self._tensors = TensorReducer(engine)
        self._attached: weakref.WeakKeyDictionary[DistributedDataParallel, None]
        self._attached = weakref.WeakKeyDictionary()
        """A set's order would differ between the ranks, which compare their models in order."""
        self._scalers: weakref.WeakSet[BackwardPasses] = weakref.WeakSet()
        self._latest: weakref.ref[BackwardPasses] | None = None

    def add_scaler(self, passes: BackwardPasses) -> None:
        self.engine.residuals = passes.state.residuals
        self._scalers.add(passes)
        self._latest = weakref.ref(passes)
        for model in self._attached:
            _add_model(passes.models, model)

    def all_reduce(self, tensors: Sequence[Tensor], passes: BackwardPasses) -> None:
        """Average them. If they are gradients, tell the latest scaler, or else these `passes`."""
        self._tensors.all_reduce(tensors)
        scalers = self._latest() if self._latest else None
        (scalers or passes).note_all_reduce(tensors)

    def attach(self, model: DistributedDataParallel) -> None:
        if self.shared is not None and isinstance(model, DistributedDataParallel):
            self._attach_to_worker(self.shared, model)
            return
        reducer = attach_ring(self.engine, model)
        if report := report_on_ring(self._config, self.engine, model, reducer):
            report.state, self._report = partial(_state_of, self._scalers), weakref.ref(report)
        self._attached[model] = None
        for passes in self._scalers:
            _add_model(passes.models, model)

    def end_report(self) -> None:
        if self._report and (found := self._report()):
            found.report.close()

    def _attach_to_worker(self, models: Models, model: DistributedDataParallel) -> None:
        scalers = self._scalers

        def check_scaler() -> None:
            if not scalers:
                raise ConfigError(_NO_SCALER)

        facts = flatten(models.config.local_steps) | {"report.enable": self._config.report.is_on}
        self.engine.require_same(facts, model.device)
        workers = models.begin_local_steps(model.device).workers
        reducer = attach_ring(self.engine, model, within=workers.inner)
        assert reducer is not None
        reducer.on_first_use = check_scaler
        _add_model(models, model)


def _state_of(scalers: Iterable[BackwardPasses]) -> tuple[float, int | None]:
    states = (passes.state for passes in scalers)
    return next(((state.scale.value, state.skips.total) for state in states), (1.0, None))


def _add_model(models: Models, model: DistributedDataParallel) -> None:
    models.convert(model.module)
    models.hook_forward(model)
