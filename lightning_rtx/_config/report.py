"""The `report` section."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from lightning_rtx._config.model import Settings

REPORT_VARIABLE = "LIGHTNING_RTX_RUN_REPORT"
"""It holds the file of `lightning-rtx run --report`, which comes before the config's."""


def _report_file(value: object) -> str:
    is_path = isinstance(value, str | os.PathLike)
    if not (is_path and Path(value).suffix.lower() in (".json", ".html")):  # type: ignore[arg-type]
        raise ValueError("Input should be the name of a file that ends in .json or .html")
    return str(value)


class ReportConfig(Settings):
    """The closing report, which says where a step's time has gone."""

    prefix = "report."

    enable: bool = True
    """Prints it on standard error, after 100 steps and at the end."""
    path: Annotated[str, BeforeValidator(_report_file)] | None = None
    """A `.json` or `.html` file to which the first rank also writes it."""

    @property
    def file(self) -> Path | None:
        given = os.environ.get(REPORT_VARIABLE) or self.path
        return Path(given).expanduser().absolute() if given else None

    @property
    def is_on(self) -> bool:
        """Whether the run is timed at all."""
        return self.enable or self.file is not None
