"""Lightning's private names, under both of the names by which it can be imported."""

import inspect
import traceback
from types import ModuleType
from typing import Any

from lightning_utilities.core import rank_zero

# Each import points the shared `rank_zero_info` at its own logger. That of the user's import stays,
# or their logging settings would stop acting.
_users_logger = getattr(rank_zero, "log", None)

import lightning_fabric  # noqa: E402
import pytorch_lightning  # noqa: E402

# isort: split
import lightning.fabric  # noqa: E402
import lightning.pytorch  # noqa: E402

if _users_logger is not None and _users_logger.name != rank_zero.__name__:
    rank_zero.log = _users_logger

from lightning_rtx._compat import Private  # noqa: E402


def framework_of(trainer: object) -> ModuleType:
    """The import of Lightning that a Trainer comes from. Each has its own copy of every class."""
    is_older = isinstance(trainer, pytorch_lightning.Trainer)
    return pytorch_lightning if is_older else lightning.pytorch


_SAVES_AND_LOADS = {
    getattr(inspect.unwrap(method), "__code__", None)  # type: ignore[arg-type]
    for method in [
        lightning.pytorch.Trainer.save_checkpoint,
        pytorch_lightning.Trainer.save_checkpoint,
        lightning.fabric.Fabric.save,
        lightning.fabric.Fabric.load,
        lightning_fabric.Fabric.save,
        lightning_fabric.Fabric.load,
    ]
}


def is_in_save_or_load() -> bool:
    """Return whether the caller runs under `Trainer.save_checkpoint`, `Fabric.save` or `load`.

    Lightning gives a strategy no other sign of that.
    """
    return any(frame.f_code in _SAVES_AND_LOADS for frame, _ in traceback.walk_stack(None))


def in_trainer(path: str) -> tuple[str, str]:
    return f"lightning.pytorch.{path}", f"pytorch_lightning.{path}"


def _in_fabric(path: str) -> tuple[str, str]:
    return f"lightning.fabric.{path}", f"lightning_fabric.{path}"


_DDP, _FABRIC_DDP = in_trainer("strategies.DDPStrategy"), _in_fabric("strategies.DDPStrategy")

ddp_kwargs = Private("_ddp_kwargs", *_DDP, *_FABRIC_DDP)
num_nodes = Private("_num_nodes", *_DDP, *_FABRIC_DDP)
group_backend = Private("_get_process_group_backend", *_DDP, *_FABRIC_DDP)
timeout = Private("_timeout", *_DDP, *_FABRIC_DDP)

comm_hook = Private("_ddp_comm_hook", *_DDP)
setup_model = Private("_setup_model", *_DDP)
start_method = Private("_start_method", *_DDP)
launcher = Private("_launcher", *_DDP)
configure_launcher = Private("_configure_launcher", *_DDP)
precision_plugin = Private("_precision_plugin", *_DDP)
after_closure = Private("_after_closure", *in_trainer("plugins.Precision"))
clip_gradients = Private("_clip_gradients", *in_trainer("plugins.Precision"))
module_trainer = Private("_trainer", *in_trainer("LightningModule"))
before_transfer = Private("_on_before_batch_transfer", *in_trainer("LightningModule"))
spawning_launcher = Private("_MultiProcessingLauncher", *in_trainer("strategies.launchers"))
mock_optimizer = Private("_MockOptimizer", *in_trainer("core.optimizer"))
tuner_exit = Private("_TunerExitException", *in_trainer("utilities.exceptions"))

wrapped_sampler = Private("_sampler", *_in_fabric("utilities.distributed._DatasetSamplerWrapper"))
fabric_precision = Private("_precision", *_FABRIC_DDP)
fabric_setup_distributed = Private("_setup_distributed", *_FABRIC_DDP)
fabric_convert_state = Private("_convert_stateful_objects_in_state", *_FABRIC_DDP)


class _OptionalBackward:
    """A plugin's `backward` that passes for the base class's, where Fabric compares their code."""

    def __init__(self, plugin: Any) -> None:
        self._plugin, self.__wrapped__ = plugin, plugin._plugins.Precision.backward

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        type(self._plugin).backward(self._plugin, *args, **kwargs)


def allow_plain_backward(plugin: Any, is_allowed: bool) -> None:
    """Fabric raises in `loss.backward()` if the precision plugin overrides `backward`."""
    vars(plugin).pop("backward", None)
    if is_allowed:
        plugin.backward = _OptionalBackward(plugin)
