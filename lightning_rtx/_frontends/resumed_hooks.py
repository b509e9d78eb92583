"""What the Trainers share in running, on resume, an epoch's end that was due at the checkpoint."""

import contextlib
import warnings
from collections.abc import Iterator

from lightning_rtx._errors import RTXError


@contextlib.contextmanager
def tolerating_empty_epoch(hook: str) -> Iterator[None]:
    """The user's hook may need what it has kept from the epoch's batches, and no checkpoint has."""
    try:
        yield
    except RTXError:
        raise
    except Exception as error:
        warnings.warn(
            f"{hook} was due when the checkpoint was saved, and has failed on resume, where the "
            f"epoch has no batches left: {error!r}. Training goes on.",
            stacklevel=1,
        )
