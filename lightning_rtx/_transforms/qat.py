"""Quantisation-aware training: round weights and inputs in forward, and nothing in backward."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rtx._comm.communicator import Communicator
from lightning_rtx._compat.autograd import foreach, is_in_backward
from lightning_rtx._compat.hooks import NO_OP, RunHook, reduce_if_installed
from lightning_rtx._compat.modules import (
    buffer_dict,
    forward_pre_hooks,
    is_convolution,
    outside_compiled_code,
    parameter_dict,
    without_torch_function,
)
from lightning_rtx._config import SKIP_QUANT, QatConfig
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.modules import Scope, Slot, matches, submodules, swapped_in
from lightning_rtx._step.gradients import full_tensor

CHECKPOINT_KEY = "lightning_rtx_ranges"
_RATE = 0.9
_RANGE = "input_range"
"""The buffer of a layer's input range, 0 until the first step. It is not in the `state_dict`."""
_PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def _quantize(values: Tensor, peak: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Quantise symmetrically about zero. Gives the integers, as floats, and their scale."""
    levels = 2 ** (bits - 1) - 1
    dtype = torch.promote_types(values.dtype, torch.float32)
    scale = (peak.to(dtype) / levels).clamp(min=torch.finfo(torch.float32).tiny)
    return (values.detach().to(dtype) / scale).round_().clamp_(-levels, levels), scale


def _straight_through(values: Tensor, integers: Tensor, scale: Tensor) -> Tensor:
    # The bracket is exactly zero, and keeps an inf from being clamped out of sight.
    return (integers * scale).to(values.dtype) + (values - values.detach())


class _Hook(RunHook):
    """Calls one of a quantizer's functions. A copy is that hook of the quantizer's copy."""

    def __init__(self, quantizer: "Quantizer", name: str, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.quantizer, self._name = quantizer, name

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            _warn_of_graph_breaks()
        return self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.quantizer, self._name, NO_OP)


@outside_compiled_code
def _warn_of_graph_breaks() -> None:
    warnings.warn("qat breaks the graph of torch.compile at each quantised layer.", stacklevel=1)


class Quantizer:
    """Rounds one layer's weights and input. It stays after the run, and in the layer's copies.

    Pickles hold the names of this class, of its three hooks and of `from_fields`.
    """

    def __init__(self, config: QatConfig) -> None:
        self.config = config
        self.seen: Tensor | None = None
        """The largest input of the micro-batch in hand."""
        self.kept: Tensor | None = None
        """The largest input of the step's earlier micro-batches."""
        scope = Scope(self._rounded_weights)
        self.enter = _Hook(self, "enter", scope.enter)
        self.leave = _Hook(self, "leave", scope.leave)
        self.round_input = _Hook(self, "round_input", self._round_input)

    @staticmethod
    def from_fields(fields: Mapping[str, Any]) -> "Quantizer":
        return Quantizer(QatConfig(**fields))

    def __deepcopy__(self, _: object) -> "Quantizer":
        return Quantizer(self.config.model_copy())

    def __reduce__(self) -> tuple[Any, ...]:
        warning = "This model was trained with qat. Without lightning-rtx, it rounds nothing."
        path = f"{__name__}:Quantizer.from_fields"
        return reduce_if_installed(path, self.config.model_dump(), warning)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """Load a pickle of 0.2.0."""
        Quantizer.__init__(self, state["config"])

    def quantize_weight(self, layer: nn.Module, weight: Tensor) -> tuple[Tensor, Tensor]:
        is_transposed = getattr(layer, "transposed", False) or type(layer).__name__ == "Conv1D"
        channel = int(is_transposed) if self.config.channel_wise_abs_max else None
        others = [dim for dim in range(weight.dim()) if dim != channel]
        return _quantize(weight, weight.detach().abs().amax(others, True), self.config.weight_bits)

    @contextlib.contextmanager
    def _rounded_weights(self, layer: nn.Module) -> Iterator[None]:
        slots = list(_weight_slots(layer).values())
        with without_torch_function():  # amp's lists are for the model's own ops
            weights = [owner[name] for owner, name in slots]
            rounded = [_straight_through(w, *self.quantize_weight(layer, w)) for w in weights]
        with swapped_in(slots, rounded):
            yield

    @outside_compiled_code
    def _round_input(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        values = args[0] if args else next(iter(kwargs.values()))
        if not values.numel():
            return None
        with without_torch_function():
            known, peak = layer.get_buffer(_RANGE), values.detach().abs().max().float()
            if layer.training and not is_in_backward():
                self.seen = _larger(self.seen, peak)
            integers = _quantize(
                values, torch.where(known > 0, known, peak), self.config.activation_bits
            )
            values = _straight_through(values, *integers)
        return (
            ((values, *args[1:]), kwargs) if args else (args, kwargs | {next(iter(kwargs)): values})
        )


def _larger(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first.maximum(second)


def _weight_slots(layer: nn.Module) -> dict[str, Slot]:
    """The weights that a layer rounds. Attention never calls `out_proj`, so it takes that too."""
    if not isinstance(layer, nn.MultiheadAttention):
        return {"weight": (parameter_dict(layer), "weight")}
    own = parameter_dict(layer)
    slots = {name: (own, name) for name in _PROJECTIONS if own.get(name) is not None}
    return slots | {"out_proj.weight": (parameter_dict(layer.out_proj), "weight")}


def _quantizer_of(layer: nn.Module) -> Quantizer | None:
    return next((h.quantizer for h in forward_pre_hooks(layer) if isinstance(h, _Hook)), None)


def _layers(model: nn.Module) -> dict[str, tuple[nn.Module, Quantizer]]:
    found = ((name, layer, _quantizer_of(layer)) for name, layer in model.named_modules())
    return {name: (layer, quantizer) for name, layer, quantizer in found if quantizer}


def _chosen(model: nn.Module, patterns: list[str]) -> dict[str, nn.Module]:
    skipped: set[nn.Module] = set()
    for pattern in patterns:
        found = [
            module
            for name, module in submodules(model).items()
            if pattern in name
            or matches(pattern, name, module)
            or vars(module).get(pattern) is True
        ]
        if not found and pattern != SKIP_QUANT:
            warnings.warn(
                f"qat.not_quant_pattern has '{pattern}', which matches no module.", stacklevel=1
            )
        skipped.update(part for module in found for part in module.modules())
    skipped.update(m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention))
    kinds = nn.Linear, nn.MultiheadAttention
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer not in skipped
        and (isinstance(layer, kinds) or is_convolution(layer) or type(layer).__name__ == "Conv1D")
    }


def apply(model: nn.Module, config: QatConfig) -> None:
    """Quantise a model. Layers that are quantised already take the settings, and keep ranges."""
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
        layer.register_forward_pre_hook(quantizer.enter)  # as the innermost scope
        layer.register_forward_hook(quantizer.leave, prepend=True, always_call=True)
        if not isinstance(layer, nn.MultiheadAttention):
            unknown = torch.zeros((), dtype=torch.float32, device=weights[0].device)
            layer.register_buffer(_RANGE, unknown, persistent=False)
            layer.register_forward_pre_hook(quantizer.round_input, with_kwargs=True)


class InputRanges:
    """Moves each layer's input range towards the largest input on any rank, once a taken step."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, Quantizer] = {}

    def add_model(self, model: nn.Module) -> None:
        self._layers |= {m: each for m, each in _layers(model).values() if _RANGE in buffer_dict(m)}

    def end_micro_batch(self, *, keep: bool) -> None:
        for each in self._layers.values():
            each.seen, each.kept = None, _larger(each.kept, each.seen if keep else None)

    @torch.no_grad()
    def end_step(self, comm: Communicator, *, keep: bool) -> None:
        known = [layer.get_buffer(_RANGE) for layer in self._layers]
        if keep and known:
            old = torch.stack(known).float()
            kept = (each.kept for each in self._layers.values())
            peaks = torch.stack([old.new_zeros(()) if k is None else k for k in kept])
            peaks = peaks.nan_to_num(0, 0)
            comm.all_reduce(peaks, "max")
            moved = torch.where(old > 0, peaks.lerp(old, _RATE), peaks)
            foreach("copy_", known, torch.where(peaks > 0, moved, old).unbind())
        for each in self._layers.values():
            each.kept = None


def ranges_of(model: nn.Module) -> dict[str, float]:
    layers = ((name, buffer_dict(layer).get(_RANGE)) for name, (layer, _) in _layers(model).items())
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
    if unknown := [name for name, known in ranges_of(module).items() if not known]:
        warnings.warn(
            f"The export has no input_scale for {len(unknown)} of its layers, such as "
            f"'{unknown[0]}'. No step has called them in training mode, or the weights were loaded "
            "without their ranges. A layer whose weight is used without a call is not trained "
            "with rounding: add it to qat.not_quant_pattern.",
            stacklevel=2,
        )
    return dict(item for name, found in layers.items() for item in _exported(name, *found))


def _exported(name: str, layer: nn.Module, quantizer: Quantizer) -> Iterable[tuple[str, Any]]:
    config, known = quantizer.config, buffer_dict(layer).get(_RANGE)
    for key, (owner, own_name) in _weight_slots(layer).items():
        integers, scale = quantizer.quantize_weight(layer, full_tensor(owner[own_name]))
        bias = owner.get(own_name.replace("weight", "bias"))
        if own_name in _PROJECTIONS[1:] and owner["in_proj_bias"] is not None:
            bias = full_tensor(owner["in_proj_bias"]).chunk(3)[_PROJECTIONS.index(own_name) - 1]
        fields = {
            "weight": integers.to(torch.int8 if config.weight_bits <= 8 else torch.int16),
            "weight_scale": scale,
            "bias": None if bias is None else full_tensor(bias),
            "input_scale": _quantize(known, known, config.activation_bits)[1].cpu()
            if known
            else None,
            "weight_bits": config.weight_bits,
            "activation_bits": config.activation_bits,
        }
        yield ".".join(filter(None, [name, key.removesuffix("weight").rstrip("._")])), fields
