"""Read and complete the arguments of `Accelerator`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs, str_to_bool
from torch import nn

from lightning_rtx._config import RTXConfig
from lightning_rtx._errors import ConfigError
from lightning_rtx._step import start
from lightning_rtx._step.mode import refuse_precision

_PRECISIONS = {"no": "32-true", "fp16": "16-mixed", "bf16": "bf16-mixed"}
_OTHER_ENGINES = {  # the variable that `accelerate launch` sets, and the arguments
    "DeepSpeed": ("ACCELERATE_USE_DEEPSPEED", "deepspeed_plugin", "deepspeed_plugins"),
    "FSDP": ("ACCELERATE_USE_FSDP", "fsdp_plugin"),
    "Megatron-LM": ("ACCELERATE_USE_MEGATRON_LM", "megatron_lm_plugin"),
    "A parallelism config": (
        "ACCELERATE_USE_PARALLELISM_CONFIG",
        "parallelism_config",
        "torch_tp_plugin",
    ),
}


def refuse_other_engines(arguments: Mapping[str, Any]) -> None:
    for name, (variable, *keywords) in _OTHER_ENGINES.items():
        sources = [keyword for keyword in keywords if arguments.get(keyword)]
        sources += [f"Accelerate's config ({variable})"] * str_to_bool(os.getenv(variable) or "0")
        if sources:
            raise ConfigError(
                f"{name} is set up by {sources[0]}, and cannot be used with lightning-rtx, which "
                "builds on DDP. Turn it off, or use the stock Accelerator."
            )


def precision_of(mixed_precision: str) -> str:
    if mixed_precision not in _PRECISIONS:
        raise refuse_precision(mixed_precision)
    return _PRECISIONS[mixed_precision]


def mixed_precision_of(precision: str) -> str:
    return next(theirs for theirs, ours in _PRECISIONS.items() if ours == precision)


def refuse_other_hook(handler: DistributedDataParallelKwargs | None) -> None:
    if handler and handler.comm_hook != DDPCommunicationHookType.NO:
        raise start.refuse_other_hook("comm_hook")


def tuned(
    handler: DistributedDataParallelKwargs | None, config: RTXConfig, model: nn.Module
) -> DistributedDataParallelKwargs:
    handler = handler or DistributedDataParallelKwargs()
    return dataclasses.replace(handler, **start.ddp_arguments(config, handler.to_kwargs(), model))
