"""Read a micro-batch's weight from `training_step`, inside DDP's forward."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_rtx._errors import ConfigError
from lightning_rtx._session import MicroBatch, Session


class NoBatch(tuple[()]):
    """Stands for a batch of None, which Lightning would pass over while the other ranks wait."""


class WeightedStep:
    """Wraps `training_step`, to read `num_items` and to give an empty micro-batch a loss.

    DDP looks for unused parameters when its forward returns, so the loss must exist by then.
    """

    def __init__(self, module: nn.Module, session: Session) -> None:
        self.micro_batch = MicroBatch()
        """The latest one, with the `num_items` that `training_step` returned."""
        self._module, self._session = module, session
        self._synchronised = [m for m in module.modules() if isinstance(m, nn.SyncBatchNorm)]

    @contextlib.contextmanager
    def installed(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Wrap the method for one call. Lightning redirects it to DDP by the same means."""
        attributes, name = vars(self._module), "training_step"
        original, own = getattr(self._module, name), attributes.get(name)

        def restore() -> None:
            attributes.pop(name, None)
            if own is not None:
                attributes[name] = own

        def weighted(*args: Any, **kwargs: Any) -> Any:
            restore()
            return self._run(original, args, kwargs)

        attributes[name], self.micro_batch = weighted, micro_batch
        try:
            yield
        finally:
            restore()

    def _run(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # SyncBatchNorm's backward is a collective, so it must run even where no loss leads to it.
        roots: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            for layer in self._synchronised:
                hooks.enter_context(layer.register_forward_hook(lambda *io: roots.append(io[2])))
            output = None if args and isinstance(args[0], NoBatch) else step(*args, **kwargs)
        if output is None and self._session.world.size == 1 and not self._session.data:
            return None  # which Lightning itself takes, on one device
        fields = dict(output) if isinstance(output, Mapping) else {"loss": output}
        loss = fields.get("loss")
        if "loss" not in fields or not isinstance(loss, Tensor | None):
            raise ConfigError(
                f"training_step returned {output!r:.80}. It must return a tensor, None, or a "
                "mapping with the key 'loss' and, if you wish, 'num_items'."
            )
        num_items = 0 if loss is None else fields.get("num_items")
        self.micro_batch = self.micro_batch.with_num_items(num_items)
        if self.micro_batch.has_weight:
            return output
        if loss is not None:
            roots.append(loss)
        return fields | {"loss": self._session.empty_loss(roots), "num_items": 0}
