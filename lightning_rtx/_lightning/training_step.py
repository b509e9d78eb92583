"""Read a micro-batch's weight from `training_step`, inside DDP's forward."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_rtx._errors import ConfigError
from lightning_rtx._step.backward import Backward, counts_of
from lightning_rtx._step.counts import Counts


class NoBatch(tuple[()]):
    """Stands for a batch of None, which Lightning would pass over while the other ranks wait."""


class WeighedStep:
    """Gives DDP a loss for a micro-batch that has none, or that weighs nothing."""

    def __init__(self, module: nn.Module, backward: Backward) -> None:
        self.counts = Counts()
        """Of the latest micro-batch."""
        self._module, self._backward = module, backward
        self._synchronised = [m for m in module.modules() if isinstance(m, nn.SyncBatchNorm)]

    @contextlib.contextmanager
    def installed(self, samples: int | None) -> Iterator[None]:
        """For one call. Lightning reaches `training_step` by the same means."""
        attributes, name = vars(self._module), "training_step"
        original, own = getattr(self._module, name), attributes.get(name)

        def restore() -> None:
            attributes.pop(name, None)
            if own is not None:
                attributes[name] = own

        def weighed(*args: Any, **kwargs: Any) -> Any:
            restore()
            return self._run(original, args, kwargs, samples)

        attributes[name] = weighed
        try:
            yield
        finally:
            restore()

    def _run(self, step: Callable[..., Any], args: Any, kwargs: Any, samples: int | None) -> Any:
        # SyncBatchNorm's backward is a collective, so it must run even where no loss leads to it.
        roots: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            for layer in self._synchronised:
                hooks.enter_context(layer.register_forward_hook(lambda *io: roots.append(io[2])))
            output = None if args and isinstance(args[0], NoBatch) else step(*args, **kwargs)
        fields = dict(output) if isinstance(output, Mapping) else {"loss": output}
        if "loss" not in fields or not isinstance(loss := fields["loss"], Tensor | None):
            raise ConfigError(
                f"training_step returned {output!r:.80}. It must return a tensor, None, or a "
                "mapping with the key 'loss' and, if you wish, 'num_items'."
            )
        self.counts = counts_of(0 if loss is None else fields.get("num_items"), samples)
        if self.counts.weight:
            return output
        roots += [] if loss is None else [loss]
        return fields | {"loss": self._backward.empty_loss(roots, touch_all=True), "num_items": 0}
