"""Check the keywords of `RTXStrategy`. DDPStrategy would swallow a misspelt one."""

import inspect
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_rtx._config import RTXConfig, unknown_name
from lightning_rtx._errors import ConfigError
from lightning_rtx._step.start import refuse_other_hook

_HOOK_ARGUMENTS = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


def check_names(given: dict[str, Any], strategy: type[Any]) -> None:
    known = {
        *inspect.signature(strategy).parameters,
        *inspect.signature(DistributedDataParallel).parameters,
    } - {"kwargs", "module", "device_ids"}
    for name in sorted(given.keys() - known):
        for section, fields in RTXConfig().to_dict().items():
            if name == section or name in fields:
                inner = "..." if name == section else f"{{'{name}': {given[name]!r}}}"
                raise ConfigError(
                    f"'{name}' belongs in the config: RTXStrategy({{'{section}': {inner}}})."
                )
        raise unknown_name("RTXStrategy argument", name, sorted(known))


def refuse_other_hooks(given: dict[str, Any]) -> None:
    for name in _HOOK_ARGUMENTS:
        if given.get(name) is not None:
            raise refuse_other_hook(name)
