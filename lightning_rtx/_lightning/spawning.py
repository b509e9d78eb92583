"""Bring back from spawned ranks what the `state_dict` lacks: qat's ranges, the tuner's winner."""

from typing import Any

from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from pytorch_lightning.strategies.launchers import multiprocessing as older

from lightning_rtx._transforms import qat

_CONFIG = "lightning_rtx_config"


class _WithOurResults:
    def get_extra_results(self, trainer: Any) -> dict[str, Any]:
        extra = super().get_extra_results(trainer)  # type: ignore[misc]
        ranges = qat.ranges_of(trainer.lightning_module)
        return extra | {qat.CHECKPOINT_KEY: ranges, _CONFIG: trainer.strategy.config.to_dict()}

    def update_main_process_results(self, trainer: Any, extra: dict[str, Any]) -> None:
        super().update_main_process_results(trainer, extra)  # type: ignore[misc]
        if trainer.strategy.config.tuning.enable:
            for name, section in extra[_CONFIG].items():
                setattr(trainer.strategy.config, name, section)
        if ranges := extra[qat.CHECKPOINT_KEY]:
            if (config := trainer.strategy.config.qat).enable:
                qat.apply(trainer.lightning_module, config)
            qat.load_ranges(trainer.lightning_module, ranges)


class _Launcher(_WithOurResults, _MultiProcessingLauncher):
    pass


class _OlderLauncher(_WithOurResults, older._MultiProcessingLauncher):
    pass


def launcher_for(strategy: Any) -> Any:
    """In place of the stock one that the strategy has."""
    kind = _Launcher if isinstance(strategy.launcher, _MultiProcessingLauncher) else _OlderLauncher
    return kind(strategy, start_method=strategy._start_method)
