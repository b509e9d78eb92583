"""Keep only a block's inputs, and run it again in backward."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_rtx._config import RecomputeConfig
from lightning_rtx._errors import ConfigError
from lightning_rtx._transforms import names, scopes

_SMALL_BUFFER = 1 << 16


def apply(model: nn.Module, config: RecomputeConfig, others: Sequence[nn.Module]) -> ExitStack:
    """Gives what undoes it."""
    if config.checkpoints:
        chosen = names.select(
            "recompute.checkpoints", config.checkpoints, names.submodules(model), others
        )
    else:
        chosen = names.repeated_blocks(model)
    blocks = names.outermost(chosen)
    if not blocks and not any(config.checkpoints or names.repeated_blocks(m) for m in others):
        raise ConfigError(
            "recompute.checkpoints names no module that is called, and the model has no repeated "
            "blocks to pick. Name the modules to recompute. The model's own are: "
            f"{', '.join(name for name, _ in model.named_children()) or 'none'}."
        )
    undo = ExitStack()
    for block in blocks:
        if not isinstance(own := vars(block).get("forward"), _Recomputed):
            vars(block)["forward"] = _Recomputed(block, own)
            undo.callback(_restore, block, own)
    return undo


def _restore(block: nn.Module, own: Any) -> None:
    del vars(block)["forward"]
    if own is not None:
        vars(block)["forward"] = own


class _Recomputed:
    """Stands in a block's `forward`, so that its hooks run once and its keys stay."""

    def __init__(self, block: nn.Module, own_forward: Any) -> None:
        self._block, self._own = block, own_forward

    @property
    def __wrapped__(self) -> Any:
        """Also for whoever inspects the signature."""
        return self._own or type(self._block).forward.__get__(self._block)

    @torch._disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward, block = self.__wrapped__, self._block
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        buffers, at_start = _Buffers(block), _without_later_edits((args, kwargs))
        has_run = False

        def run(*_: Any) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return forward(*args, **kwargs)
            with ExitStack() as stack:
                for make in scopes.makers_of(block):
                    stack.enter_context(make(block))
                stack.enter_context(buffers.as_at_start())
                again, keywords = _without_later_edits(at_start)
                return forward(*again, **keywords)

        # torch keeps the random state of the cards that these lie on, and sees edits to them.
        inputs = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if (weight := next(block.parameters(), None)) is not None:
            inputs.append(torch.empty(0, device=weight.device))
        output = checkpoint(run, *inputs, use_reentrant=False)
        buffers.drop_constants()
        return output


class _Buffers:
    """The second run works on copies from before the first, so statistics move only once."""

    def __init__(self, block: nn.Module) -> None:
        self._saved = [
            ((module._buffers, name), buffer, buffer._version, buffer.clone())
            for module in block.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and not buffer.is_inference()
        ]

    def drop_constants(self) -> None:
        # Small ones are kept in any case, since BatchNorm's kernels leave the version as it is.
        self._saved = [
            ((owner, name), buffer, version, start)
            for (owner, name), buffer, version, start in self._saved
            if buffer.numel() <= _SMALL_BUFFER
            or owner[name] is not buffer
            or buffer._version != version
        ]

    def as_at_start(self) -> Any:
        slots = [slot for slot, *_ in self._saved]
        return scopes.holding(slots, [start.clone() for *_, start in self._saved])


def _without_later_edits(value: Any) -> Any:
    """Copy the containers, and share the tensors: a block may append to a cache that it gets."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_later_edits, value))
    if type(value) is dict:
        return {key: _without_later_edits(item) for key, item in value.items()}
    if type(value).__module__ == "transformers.cache_utils":
        value = copy.copy(value)
        vars(value).update(_without_later_edits(vars(value)))
    return value
