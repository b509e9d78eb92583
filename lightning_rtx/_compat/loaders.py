"""The private class through which every `DataLoader` gives its batches."""

from collections.abc import Callable
from typing import Any

import wrapt

from lightning_rtx._compat import uses


@uses("torch.utils.data.dataloader", "_BaseDataLoaderIter")
def wrap_next_batch(wrapper: Callable[..., Any]) -> None:
    """Wrap its `__next__`, in the manner of `wrapt`."""
    wrapt.wrap_function_wrapper(
        "torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", wrapper
    )
