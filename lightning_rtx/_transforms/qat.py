"""Quantisation-aware training: round weights and inputs in forward, and nothing in backward."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._config import SKIP_QUANT, QatConfig
from lightning_rtx._errors import ConfigError
from lightning_rtx._step.gradients import whole
from lightning_rtx._transforms import names, scopes

CHECKPOINT_KEY = "lightning_rtx_ranges"
_RATE = 0.9
_RANGE = "input_range"
"""A buffer, 0 until the first step. It is not in the `state_dict`, so that stays the plain one."""
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def _steps(values: Tensor, peak: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Whole numbers, symmetric about zero, and the size of one."""
    levels = 2 ** (bits - 1) - 1
    wide = torch.promote_types(values.dtype, torch.float32)
    scale = (peak.to(wide) / levels).clamp(min=torch.finfo(torch.float32).tiny)
    return (values.detach().to(wide) / scale).round_().clamp_(-levels, levels), scale


def _straight_through(values: Tensor, steps: Tensor, scale: Tensor) -> Tensor:
    # The bracket is exactly zero, and keeps an inf from being clamped out of sight.
    return (steps * scale).to(values.dtype) + (values - values.detach())


class Quantizer:
    """Of one layer. It stays with the model after the run, and with its copies."""

    def __init__(self, config: QatConfig) -> None:
        self.config = config
        self.seen: Tensor | None = None
        """The largest input of the micro-batch in hand."""
        self.kept: Tensor | None = None
        """The same, of the step's earlier ones."""

    def weight_steps(self, layer: nn.Module, weight: Tensor) -> tuple[Tensor, Tensor]:
        is_transposed = getattr(layer, "transposed", False) or type(layer).__name__ == "Conv1D"
        channel = int(is_transposed) if self.config.channel_wise_abs_max else None
        others = [dim for dim in range(weight.dim()) if dim != channel]
        return _steps(weight, weight.detach().abs().amax(others, True), self.config.weight_bits)

    @contextlib.contextmanager
    def __call__(self, layer: nn.Module) -> Iterator[None]:
        slots = list(_weight_slots(layer).values())
        with torch._C.DisableTorchFunction():  # amp's lists are for the model's own ops
            weights = [owner[name] for owner, name in slots]
            rounded = [_straight_through(w, *self.weight_steps(layer, w)) for w in weights]
        with scopes.holding(slots, rounded):
            yield

    def round_input(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        values = args[0] if args else next(iter(kwargs.values()))
        if not values.numel():
            return None
        with torch._C.DisableTorchFunction():
            known, peak = layer.get_buffer(_RANGE), values.detach().abs().max().float()
            if layer.training and not scopes.is_in_backward():
                self.seen = _larger(self.seen, peak)
            steps = _steps(values, torch.where(known > 0, known, peak), self.config.activation_bits)
            values = _straight_through(values, *steps)
        return (
            ((values, *args[1:]), kwargs) if args else (args, kwargs | {next(iter(kwargs)): values})
        )


def _larger(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first.maximum(second)


def _weight_slots(layer: nn.Module) -> dict[str, scopes.Slot]:
    """Attention calls none of its projections, so it rounds their weights itself."""
    if not isinstance(layer, nn.MultiheadAttention):
        return {"weight": (layer._parameters, "weight")}
    own = layer._parameters
    slots = {name: (own, name) for name in _PROJECTIONS if own.get(name) is not None}
    return slots | {"out_proj.weight": (layer.out_proj._parameters, "weight")}


def _quantizer_of(layer: nn.Module) -> Quantizer | None:
    return next((make for make in scopes.makers_of(layer) if isinstance(make, Quantizer)), None)


def _layers(model: nn.Module) -> dict[str, tuple[nn.Module, Quantizer]]:
    found = ((name, layer, _quantizer_of(layer)) for name, layer in model.named_modules())
    return {name: (layer, quantizer) for name, layer, quantizer in found if quantizer}


def _chosen(model: nn.Module, patterns: list[str]) -> dict[str, nn.Module]:
    skipped: set[nn.Module] = set()
    for pattern in patterns:
        found = [
            module
            for name, module in names.submodules(model).items()
            if pattern in name
            or names.matches(pattern, name, module)
            or vars(module).get(pattern) is True
        ]
        if not found and pattern != SKIP_QUANT:
            warnings.warn(
                f"qat.not_quant_pattern has '{pattern}', which matches no module.", stacklevel=1
            )
        skipped.update(part for module in found for part in module.modules())
    skipped.update(m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention))
    kinds = nn.Linear, nn.modules.conv._ConvNd, nn.MultiheadAttention
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer not in skipped and (isinstance(layer, kinds) or type(layer).__name__ == "Conv1D")
    }


def apply(model: nn.Module, config: QatConfig) -> None:
    """Layers that are quantised already take the new settings, and keep their ranges."""
    if not (layers := _chosen(model, config.not_quant_pattern)):
        raise ConfigError(
            "qat.enable is set, but the model has no linear or convolution layer outside "
            f"qat.not_quant_pattern={config.not_quant_pattern}."
        )
    for name, layer in layers.items():
        weights: list[Any] = [owner.get(key) for owner, key in _weight_slots(layer).values()]
        if any(weight is None or not weight.is_floating_point() for weight in weights):
            raise ConfigError(
                f"qat cannot quantise '{name}', whose weight is computed or quantised already. "
                "Add it to qat.not_quant_pattern."
            )
        if quantizer := _quantizer_of(layer):
            quantizer.config = config.model_copy()
            continue
        quantizer = Quantizer(config.model_copy())
        scopes.around(layer, quantizer, lasting=True)
        if not isinstance(layer, nn.MultiheadAttention):
            layer.register_buffer(
                _RANGE,
                torch.zeros((), dtype=torch.float32, device=weights[0].device),
                persistent=False,
            )
            layer.register_forward_pre_hook(quantizer.round_input, with_kwargs=True)


class Ranges:
    """They move once a step, by the largest input on any rank, and only if the step is taken."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, Quantizer] = {}

    def watch(self, model: nn.Module) -> None:
        self._layers |= {m: each for m, each in _layers(model).values() if _RANGE in m._buffers}

    def end_micro_batch(self, *, keep: bool) -> None:
        for each in self._layers.values():
            each.seen, each.kept = None, _larger(each.kept, each.seen if keep else None)

    @torch.no_grad()
    def end_step(self, comm: Communicator | None, *, keep: bool) -> None:
        known = [layer.get_buffer(_RANGE) for layer in self._layers]
        if keep and known:
            old = torch.stack(known).float()
            kept = (each.kept for each in self._layers.values())
            peaks = torch.stack([old.new_zeros(()) if k is None else k for k in kept])
            peaks = peaks.nan_to_num(0, 0)
            if comm:
                dist.all_reduce(peaks, dist.ReduceOp.MAX, comm.group)
            moved = torch.where(old > 0, peaks.lerp(old, _RATE), peaks)
            torch._foreach_copy_(known, torch.where(peaks > 0, moved, old).unbind())
        for each in self._layers.values():
            each.kept = None


def ranges_of(model: nn.Module) -> dict[str, float]:
    layers = ((name, layer._buffers.get(_RANGE)) for name, (layer, _) in _layers(model).items())
    return {name: float(known) for name, known in layers if known is not None}


def load_ranges(model: nn.Module, ranges: Mapping[str, float]) -> None:
    for name in ranges_of(model):
        model.get_submodule(name).get_buffer(_RANGE).fill_(ranges.get(name, 0.0))


def export_quantized(module: nn.Module) -> dict[str, dict[str, Any]]:
    """The integer form of each layer that `qat` has trained, under the layer's name.

    A layer computes with `weight * weight_scale`, on `round(input / input_scale)` clamped to
    `activation_bits` and times `input_scale`, and adds `bias`. All tensors are on the CPU.
    Attention's projections have no `input_scale`. While the model is sharded, all ranks call this.
    """
    while isinstance(module, nn.parallel.DistributedDataParallel):
        module = module.module
    if not (layers := _layers(module) if isinstance(module, nn.Module) else {}):
        raise ConfigError(
            f"export_quantized got a {type(module).__name__} with no quantised layer. Give it a "
            "model that has been run with qat.enable."
        )
    return dict(item for name, found in layers.items() for item in _exported(name, *found))


def _exported(name: str, layer: nn.Module, quantizer: Quantizer) -> Iterable[tuple[str, Any]]:
    config, known = quantizer.config, layer._buffers.get(_RANGE)
    for key, (owner, own_name) in _weight_slots(layer).items():
        steps, scale = quantizer.weight_steps(layer, whole(owner[own_name]))
        bias = owner.get(own_name.replace("weight", "bias"))
        if own_name in _PROJECTIONS[1:] and owner["in_proj_bias"] is not None:
            bias = whole(owner["in_proj_bias"]).chunk(3)[_PROJECTIONS.index(own_name) - 1]
        fields = {
            "weight": steps.to(torch.int8 if config.weight_bits <= 8 else torch.int16),
            "weight_scale": scale,
            "bias": None if bias is None else whole(bias),
            "input_scale": _steps(known, known, config.activation_bits)[1].cpu() if known else None,
            "weight_bits": config.weight_bits,
            "activation_bits": config.activation_bits,
        }
        yield ".".join(filter(None, [name, key.removesuffix("weight").rstrip("._")])), fields
