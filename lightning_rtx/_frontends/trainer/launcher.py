"""The launcher of spawned and forked ranks."""

from typing import Any

import lightning.pytorch as pl
import pytorch_lightning

from lightning_rtx._checkpoint import RANGES_KEY, load_ranges, ranges_of
from lightning_rtx._compat import lightning as private

_CONFIG = "lightning_rtx_config"


class _WithOurResults:
    """Brings back from spawned ranks what a `state_dict` lacks: qat's ranges, the tuned config."""

    def get_extra_results(self, trainer: Any) -> dict[str, Any]:
        extra = super().get_extra_results(trainer)  # type: ignore[misc]
        ranges = ranges_of(trainer.lightning_module)
        return extra | {RANGES_KEY: ranges, _CONFIG: trainer.strategy.config.to_dict()}

    def update_main_process_results(self, trainer: Any, extra: dict[str, Any]) -> None:
        super().update_main_process_results(trainer, extra)  # type: ignore[misc]
        if trainer.strategy.config.tuning.enable:
            for name, section in extra[_CONFIG].items():
                setattr(trainer.strategy.config, name, section)
        if ranges := extra[RANGES_KEY]:
            load_ranges(trainer.lightning_module, ranges, trainer.strategy.config)


_StockLauncher: Any = private.spawning_launcher(pl.strategies.launchers)
_OlderStockLauncher: Any = private.spawning_launcher(pytorch_lightning.strategies.launchers)


class _Launcher(_WithOurResults, _StockLauncher):  # type: ignore[misc]
    """The launcher of spawned and forked ranks for `lightning.pytorch`."""


class _OlderLauncher(_WithOurResults, _OlderStockLauncher):  # type: ignore[misc]
    """The same for `pytorch_lightning`."""
