"""Stage 3 leaves small adapters whole, since gathering them would cost more than it saves."""

from collections.abc import Sequence

from torch import Tensor, nn

from lightning_rtx._params.frozen.models import is_quantised
from lightning_rtx._params.replicated import ReplicatedWeights
from lightning_rtx._params.sharded_tensor import ShardedTensor
from lightning_rtx._params.unsharding import Unsharder

_MOST_VALUES, _LEAST_BASE = 1 << 20, 4


def small_adapters(model: nn.Module) -> list[Tensor]:
    """Return the small trained parameters, if the frozen ones have four times as many values."""
    trained: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
    frozen = (p for p in model.parameters() if not p.requires_grad)
    # A byte may hold two packed values.
    base = sum(2 * p.numel() if is_quantised(p) else p.numel() for p in frozen)
    if _LEAST_BASE * sum(map(Tensor.numel, trained)) > base:
        return []
    return [p for p in trained if p.numel() <= _MOST_VALUES and not isinstance(p, ShardedTensor)]


class MixedWeights:
    """The `Weights` of a run in which some parameters are sharded, and others whole."""

    def __init__(self, sharded: Unsharder, whole: ReplicatedWeights) -> None:
        self._sharded, self._whole = sharded, whole
        self.wait, self.publish, self.end_step = whole.wait, whole.publish, whole.end_step

    def buckets(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        self._sharded.buckets(parameters)
        return self._whole.buckets(_unsharded(parameters))

    def overwrite(self, parameters: Sequence[Tensor]) -> None:
        self._sharded.overwrite(parameters)
        self._whole.overwrite(_unsharded(parameters))


def _unsharded(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if not isinstance(parameter, ShardedTensor)]
