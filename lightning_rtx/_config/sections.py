"""The sections of the config and their fields."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from lightning_rtx._config.model import Count, Positive, Settings, lower_case

_YEAR_SECONDS = 365 * 24 * 3600


class RingConfig(Settings):
    """How gradients travel between ranks."""

    prefix = "ring."

    enable: bool = True
    """False leaves DDP's own all-reduce in place."""
    compression: Annotated[Literal["none", "int8"], BeforeValidator(lower_case)] = "int8"
    """The format of gradients on the link."""
    overlap: bool = True
    """False starts the exchange after backward."""
    buffer_size: Count | None = None
    """Most elements in one message, rounded up to whole tiles when compressing. Null chooses."""
    streams: Count = 2
    """Messages in flight."""
    timeout: Annotated[Positive, Field(le=_YEAR_SECONDS)] = 1800.0
    """Seconds to wait for a peer. A process group that the package starts gets it too."""
