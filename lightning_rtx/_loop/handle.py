"""What a script gets in place of DDP, where sharding replaces it or the tuner has yet to run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class LazyDDP(DistributedDataParallel):
    """Of DDP's class, so that `module`, `no_sync` and the frameworks' unwrapping go on working."""

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module, self.require_backward_grad_sync = module, True
        self.at_first_batch: Callable[[Any, Any], None] | None = None
        self.route(None)

    def route(self, ddp: DistributedDataParallel | None) -> None:
        vars(self)["_ddp"] = ddp  # not a submodule, whose keys would come twice

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.at_first_batch and torch.is_grad_enabled():
            start, self.at_first_batch = self.at_first_batch, None
            start(args, kwargs)
        if (ddp := vars(self)["_ddp"]) is None:
            return self.module(*args, **kwargs)
        ddp.require_backward_grad_sync = self.require_backward_grad_sync
        return ddp(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module,)  # a copy is outside the run
