"""Tune a Trainer's run on its first batch."""

from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_rtx._errors import ConfigError
from lightning_rtx._lightning.imports import framework_of
from lightning_rtx._lightning.training_step import NoBatch
from lightning_rtx._lightning.trial_step import training_step_of
from lightning_rtx._tuning import search
from lightning_rtx._tuning.trial import Subject


def check(module: Any) -> None:
    takes_iterator = is_param_in_hook_signature(
        module.training_step, "dataloader_iter", explicit=True
    )
    if takes_iterator or not module.automatic_optimization:
        raise ConfigError(
            "tuning cannot be used with manual optimisation or dataloader_iter: it runs "
            "training_step on a copy, which would step the real optimizers or use up the data."
        )


def tune(trainer: Any, ddp_kwargs: dict[str, Any], batch: Any, batch_idx: int) -> None:
    strategy, module = trainer.strategy, trainer.lightning_module
    transforms = trainer.precision_plugin._transforms

    def call(twin: Any, copied: Any) -> Any:
        if isinstance(batch, NoBatch):
            return None
        output = training_step_of(twin, trainer, copied, batch_idx)
        return output.get("loss") if isinstance(output, dict) else output

    facts = trainer.accumulate_grad_batches, ddp_kwargs, transforms.amp, transforms.world
    subject = Subject(module, transforms.optimizers, call, ([batch], {}), *facts, shared=[trainer])
    search.tune(subject, strategy.config, Path(trainer.default_root_dir))
    if not strategy.config.tuning.run_after_tuning:
        raise framework_of(trainer).utilities.exceptions._TunerExitException
