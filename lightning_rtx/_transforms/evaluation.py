"""Run half weights under autocast where a script calls a part of its model past the front end.

`generate` does so with an encoder. In stock, that part then runs in fp32. Under `o2` and `o3` its
weights are half, and would refuse the fp32 inputs.
"""

from collections.abc import Callable, Container
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rtx._compat.hooks import after_calls, before_calls
from lightning_rtx._params.modules import repeated_blocks


def cast_evaluations(
    model: nn.Module,
    half: Container[Tensor],
    autocast: Callable[[str], AbstractContextManager[Any]],
) -> ExitStack:
    """Hook the modules with `half` weights, down to the blocks. Closing the result undoes that."""
    inner = {
        part for block in repeated_blocks(model) for part in block.modules() if part is not block
    }
    outermost, undo = _OutermostCall(autocast), ExitStack()
    for module in model.modules():
        if module not in inner and any(parameter in half for parameter in module.parameters()):
            undo.enter_context(before_calls(module, outermost.enter, prepend=True))
            undo.enter_context(after_calls(module, outermost.leave, always_call=True))
    return undo


class _OutermostCall:
    """Turns autocast on for a call without gradients that lies in no other call of the model.

    So a region in which the model itself turns autocast off stays as it is.
    """

    def __init__(self, autocast: Callable[[str], AbstractContextManager[Any]]) -> None:
        self._autocast = autocast
        self._open: list[tuple[nn.Module, ExitStack]] = []

    def enter(self, module: nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        stack, is_outermost = ExitStack(), not self._open
        self._open.append((module, stack))
        if is_outermost and not torch.is_grad_enabled():
            kind = next(module.parameters()).device.type
            if not torch.is_autocast_enabled(kind):
                stack.enter_context(self._autocast(kind))

    def leave(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._open and self._open[-1][0] is module:
            self._open.pop()[1].close()
