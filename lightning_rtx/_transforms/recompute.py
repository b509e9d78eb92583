"""Keep only a block's inputs, and run it again in backward."""

import contextlib
import copy
import operator
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightning_rtx._compat.autograd import version_of
from lightning_rtx._compat.modules import (
    buffer_dict,
    outside_compiled_code,
    parameter_dict,
    tensors_in,
)
from lightning_rtx._config import RecomputeConfig
from lightning_rtx._data.random_states import RandomStates
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.averages import Average
from lightning_rtx._params.modules import (
    outermost,
    repeated_blocks,
    sample_of,
    scopes_of,
    select,
    submodules,
    swapped_in,
    untracked,
)

_SMALL_BUFFER, _SMALL_CONTAINER = 1 << 16, 64
_TORCHS_ATTRIBUTES = vars(nn.Module()).keys() - {"training"}


def apply(model: nn.Module, config: RecomputeConfig, others: Sequence[nn.Module]) -> ExitStack:
    """Recompute the blocks that the config picks. Closing the result undoes that."""
    if config.checkpoints:
        chosen = select("recompute.checkpoints", config.checkpoints, submodules(model), others)
    else:
        chosen = repeated_blocks(model)
    blocks = outermost(chosen)
    if not blocks and not any(config.checkpoints or repeated_blocks(m) for m in others):
        raise ConfigError(
            "recompute.checkpoints names no module that is called, and the model has no repeated "
            "blocks to pick. Name the modules to recompute. The model's own are: "
            f"{', '.join(name for name, _ in model.named_children()) or 'none'}."
        )
    undo = ExitStack()
    for block in blocks:
        own = vars(block).get("forward")
        if not isinstance(own, _Recomputed):
            vars(block)["forward"] = _Recomputed(block, own)
            undo.callback(_restore, block, own)
    return undo


def _restore(block: nn.Module, own: Any) -> None:
    del vars(block)["forward"]
    if own is not None:
        vars(block)["forward"] = own


class _Recomputed:
    """Takes the place of a block's `forward`, so that its hooks run once and its keys stay.

    A copy of the block is outside the run, and gets the plain `forward`.
    """

    def __init__(self, block: nn.Module, own_forward: Any) -> None:
        self._block, self._own = block, own_forward
        self.__wrapped__ = own_forward or type(block).forward.__get__(block)
        frozen = (name for name, p in block.named_parameters() if not p.requires_grad)
        self._has_buffers = any(True for _ in block.buffers()) or any(
            not name.endswith(("weight", "bias")) for name in frozen
        )
        """A frozen parameter counts as a buffer, such as a codebook, unless it is a layer's."""
        self._edited: set[tuple[nn.Module, str]] = set()
        self._calls, self._next_trial = 0, 1
        """In a trial, backward compares the block's two runs. Their gaps double."""

    def __reduce__(self) -> tuple[Any, ...]:
        if self._own is None:  # the new block has no state yet, so this finds its class's method
            return getattr, (self._block, "forward")
        return operator.getitem, ([self._own], 0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle of 0.2.0, whose block has no state yet either."""
        vars(self).update(state, _has_buffers=True, _edited=set(), _calls=0, _next_trial=1)
        self.__wrapped__ = self._own or self._block.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return self._run(args, kwargs)
        if self._has_buffers:  # which torch's own checkpoint may update twice
            return self._run_uncompiled("it has buffers or the like", args, kwargs)
        return checkpoint(self._trace, args, kwargs, use_reentrant=False)

    def _trace(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        # The compiler has given up. Its checkpoint now holds only the inputs of ours.
        return self._run_uncompiled("it has a graph break or a side effect", args, kwargs)

    @outside_compiled_code
    def _run_uncompiled(self, reason: str, args: Any, kwargs: dict[str, Any]) -> Any:
        warnings.warn(
            f"recompute runs {type(self._block).__name__} without torch.compile, because {reason}. "
            "To have both, wrap each block in torch.compile in place of the whole model.",
            stacklevel=1,
        )
        return self._run(args, kwargs)

    @outside_compiled_code
    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        self._calls += 1
        forward, block, is_trial = self.__wrapped__, self._block, self._calls >= self._next_trial
        given = (*args, *kwargs.values())
        state = _BlockState(block, given, self._edited, is_trial=is_trial)
        at_start = _without_later_edits((args, kwargs))
        samples: list[Tensor] | None = None

        def run(*_: Any) -> Any:
            nonlocal samples
            if samples is None:
                output = forward(*args, **kwargs)
                samples = _samples(output) if is_trial else []
                return output
            with ExitStack() as stack:
                for make in scopes_of(block):
                    stack.enter_context(make(block))
                stack.enter_context(state.as_at_start())
                again, keywords = _without_later_edits(at_start)
                output = forward(*again, **keywords)
            if is_trial:
                self._verify(samples, _samples(output))
            return output

        # torch keeps the random state of the cards that these lie on, and sees edits to them.
        inputs = [each for each in given if isinstance(each, Tensor)]
        if (weight := next(block.parameters(), None)) is not None:
            inputs.append(torch.empty(0, device=weight.device))
        with set_checkpoint_early_stop(False) if is_trial else contextlib.nullcontext():
            output = checkpoint(run, *inputs, use_reentrant=False)
        state.drop_constants()
        return output

    def _verify(self, first: list[Tensor], second: list[Tensor]) -> None:
        """Raise if the two runs differ by more than the order of a sum can explain."""
        self._next_trial = 2 * self._calls
        if len(first) != len(second) or not all(map(_is_close, first, second)):
            raise ConfigError(
                f"recompute got another output from {type(self._block).__name__} in backward, so "
                "its gradients would be wrong. It depends on something that is not replayed, such "
                "as a global counter or generator. Make that an attribute of the module, or leave "
                "the module out of recompute.checkpoints."
            )


def _is_close(first: Tensor, second: Tensor) -> bool:
    """A card adds in no fixed order. A value that is not finite is left to the step's decision."""
    tolerance = 0.01 if first.is_cuda else 1e-5
    return first.shape == second.shape and not (first - second).norm() > tolerance * first.norm()


def _samples(output: Any) -> list[Tensor]:
    with untracked():
        found = (t for t in tensors_in(output) if t.is_floating_point() and not t.is_nested)
        return [sample_of(t).float() for t in found if t.layout == torch.strided]


class _BlockState:
    """Holds what a block may read and change: its attributes, its buffers and random generators.

    The second run works on copies from before the first, so each of these moves only once. A trial
    compares values, and adds to `edited` the tensors that the block changes through their `data`.
    """

    def __init__(
        self,
        block: nn.Module,
        arguments: Sequence[Any],
        edited: set[tuple[nn.Module, str]],
        *,
        is_trial: bool,
    ) -> None:
        self._edited, self._is_trial = edited, is_trial
        self._attributes = {module: _attributes(module) for module in block.modules()}
        held = (value for each in self._attributes.values() for value in each.values())
        self._random = RandomStates([*arguments, *held])
        self._tensors = {
            (module, name): (owner, tensor, version_of(tensor), tensor.clone())
            for module in self._attributes
            for owner in (buffer_dict(module), parameter_dict(module))
            for name, tensor in owner.items()
            if tensor is not None and not tensor.is_inference()
            if owner is buffer_dict(module)
            or ((is_trial or (module, name) in edited) and _is_frozen(tensor))
        }

    def drop_constants(self) -> None:
        for (module, name), (owner, tensor, version, start) in list(self._tensors.items()):
            # Small buffers are kept in any case, since BatchNorm's kernels leave no new version.
            if owner is buffer_dict(module) and tensor.numel() <= _SMALL_BUFFER:
                continue
            is_edited = owner[name] is not tensor or version_of(tensor) != version
            if is_edited or (self._is_trial and not (tensor.is_sparse or tensor.equal(start))):
                self._edited.add((module, name))
            if (module, name) not in self._edited:
                del self._tensors[module, name]

    @contextlib.contextmanager
    def as_at_start(self) -> Iterator[None]:
        slots = [(owner, name) for (_, name), (owner, *_) in self._tensors.items()]
        values = [start.clone() for *_, start in self._tensors.values()]
        later = {module: vars(module).copy() for module in self._attributes}
        for module, attributes in self._attributes.items():
            own = vars(module)
            for name in own.keys() - _TORCHS_ATTRIBUTES:
                if name in attributes:
                    own[name] = _detached_copy(attributes[name])
                else:
                    del own[name]
        try:
            with swapped_in(slots, values), self._random.replayed():
                yield
        finally:
            for module, attributes in later.items():
                vars(module).clear()
                vars(module).update(attributes)


def _is_frozen(parameter: Tensor) -> bool:
    return type(parameter) in (nn.Parameter, Average) and not parameter.requires_grad


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {k: _detached_copy(v) for k, v in vars(module).items() if k not in _TORCHS_ATTRIBUTES}


def _detached_copy(value: Any) -> Any:
    """Copy containers, and cut tensors from their graphs, or each step would keep the last one."""
    if type(value) in (list, tuple) and len(value) <= _SMALL_CONTAINER:
        return type(value)(map(_detached_copy, value))
    if type(value) is dict and len(value) <= _SMALL_CONTAINER:
        return {key: _detached_copy(item) for key, item in value.items()}
    if isinstance(value, Tensor) and value.grad_fn is not None:
        return value.detach().requires_grad_()
    return copy.copy(value) if isinstance(value, list | dict | set) else value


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
