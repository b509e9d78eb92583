"""Hand a stock program's strategy, accelerator, Trainer or DDP over to our front ends.

Each library is patched as the program imports it. The stock code runs first and settles what the
program has asked for. If that is DDP, the object is given our class in place, so that it keeps its
identity and its arguments.
"""

import atexit
import functools
import inspect
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from lightning_rtx._compat import patched
from lightning_rtx._frontends import registry
from lightning_rtx._run import LOADING_VARIABLE, PID_VARIABLE, notices, obstacles

_FRAMEWORKS = {"lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "lightning_rtx"}
"""A DDP that one of these makes has been decided on already."""


def install() -> None:
    if not notices.is_under_run():
        return
    for framework, (module, connector) in patched.CONNECTORS.items():
        register_post_import_hook(partial(_patch_lightning, framework, connector), module)
    for module in ("lightning.fabric.fabric", "lightning_fabric.fabric"):
        register_post_import_hook(_patch_fabric, module)
    register_post_import_hook(_patch_accelerate, "accelerate.accelerator")
    register_post_import_hook(_patch_transformers, "transformers.trainer")
    register_post_import_hook(_patch_ddp, "torch.nn.parallel.distributed")
    register_post_import_hook(_patch_backend, "torch.distributed")
    register_post_import_hook(_listen_for_training, "lightning_rtx._comm.activity")
    if LOADING_VARIABLE in os.environ:
        register_post_import_hook(_patch_loading, "torch")
    atexit.register(_at_exit, Path(os.environ[notices.FOLDER_VARIABLE]))


def _patch_loading(_: ModuleType) -> None:
    from lightning_rtx._run.loading import Loading

    Loading(only_quantised=os.environ[LOADING_VARIABLE] == "quantised").install()


def _listen_for_training(module: ModuleType) -> None:
    module.activity.on_training = notices.note_training


def _at_exit(folder: Path) -> None:
    """If the command is this process, the notice comes before its exit, and not just after."""
    if str(os.getpid()) == os.environ.get(PID_VARIABLE):
        notices.say_if_unused(folder)


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Put the decorated function in a function's place. It gets the original first."""
    stock = getattr(owner, name)

    def patch(ours: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def patched_in(*args: Any, **kwargs: Any) -> Any:
            return ours(stock, *args, **kwargs)

        setattr(owner, name, patched_in)
        return ours

    return patch


def _caller() -> str:
    """The module that has called the patched function."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_globals.get("__name__", "") if frame else ""


def _is_taken(obstacle: str | None) -> bool:
    if obstacle:
        notices.say_left_alone(obstacle)
    else:
        notices.note_taken()
    return not obstacle


def _add_class(instance: Any, ours: Any, *, ours_first: bool = False) -> None:
    theirs: Any = type(instance)
    instance.__class__ = _joined(theirs, ours, ours_first)


@functools.cache
def _joined(theirs: Any, ours: Any, ours_first: bool) -> Any:
    """A class with the methods of both, under the name of the program's own."""
    bases = (ours, theirs) if ours_first or issubclass(ours, theirs) else (theirs, ours)
    order = type(theirs.__name__, bases, {}).__mro__[1:]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        """pickle would look the class up by its name, and find the program's own."""
        rest = super(joined, self).__reduce_ex__(protocol)[2:]
        return _blank, (theirs, ours, ours_first), *rest

    # Python lets an instance change its class only for one whose first base has the same layout.
    meta = type("Joined", (type(theirs),), {"mro": lambda cls: [cls, *order]})
    names = {"__module__": theirs.__module__, "__qualname__": theirs.__qualname__}
    joined: Any = meta(theirs.__name__, (theirs,), names | {"__reduce_ex__": reduce})
    return joined


def _blank(*arguments: Any) -> Any:
    return object.__new__(_joined(*arguments))


def _patch_lightning(framework: str, connector: Any, module: ModuleType) -> None:
    @_around(connector(module), "__init__")
    def connect(stock: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        strategy, ours = self.strategy, registry.strategy_class(framework)
        if obstacles.is_one_device_with_options(strategy):
            strategy = ours()
            strategy._stands_for_one_device = True
            arguments = inspect.signature(stock).bind(self, *args, **kwargs).arguments
            stock(**arguments | {"strategy": strategy})
        if not isinstance(strategy, ours) and _is_taken(obstacles.of_strategy(strategy, ours)):
            _add_class(strategy, ours)
            strategy._take_over(None)


def _patch_fabric(module: ModuleType) -> None:
    @_around(module.Fabric, patched.validate_launched.name)
    def validate_launched(stock: Any, self: Any) -> None:
        """On one device, a script need not call `launch`."""
        is_ours = getattr(self.strategy, "_stands_for_one_device", False)
        if is_ours and not patched.is_launched(self):
            self.launch()
        stock(self)


def _patch_accelerate(module: ModuleType) -> None:
    @_around(module.Accelerator, "__init__")
    def initialise(stock: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        from lightning_rtx._config import resolve_config
        from lightning_rtx._session import has_other_ranks
        from lightning_rtx.accelerate import RTXAccelerator

        had_group = has_other_ranks()
        stock(self, *args, **kwargs)
        is_decided = isinstance(self, RTXAccelerator) or _caller() == "transformers.trainer"
        if not is_decided and _is_taken(obstacles.of_accelerator(self)):
            _add_class(self, RTXAccelerator)
            given = inspect.signature(stock).bind(self, *args, **kwargs).arguments
            self._take_over(resolve_config(None), had_group=had_group, given=given)


def _patch_transformers(module: ModuleType) -> None:
    @_around(module.Trainer, "create_accelerator_and_postprocess")
    def create_accelerator(stock: Any, self: Any) -> None:
        from lightning_rtx._config import resolve_config
        from lightning_rtx.transformers import RTXTrainer

        stock(self)
        if not isinstance(self, RTXTrainer) and _is_taken(
            obstacles.of_accelerator(self.accelerator)
        ):
            # The options must also act on a subclass's methods that do not call `super()`.
            _add_class(self, RTXTrainer, ours_first=obstacles.has_options())
            self._take_over(resolve_config(None))


def _patch_ddp(module: ModuleType) -> None:
    ddp = module.DistributedDataParallel

    @_around(ddp, "__init__")
    def initialise(stock: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        from lightning_rtx._run import bare_ddp

        if _caller().partition(".")[0] in _FRAMEWORKS:
            stock(self, *args, **kwargs)
            return
        given = inspect.signature(stock).bind(self, *args, **kwargs).arguments
        with bare_ddp.offloading(self, given["module"], given.get("process_group")):
            stock(self, *args, **kwargs)
        if _is_taken(bare_ddp.obstacle(self)):
            bare_ddp.attach(self)

    @_around(ddp, "register_comm_hook")
    def register_hook(stock: Any, self: Any, state: Any, hook: Any) -> None:
        from lightning_rtx._comm import hand_over

        if hand_over(self, partial(hook, state)):
            notices.say_left_alone(obstacles.OWN_HOOK)
        else:
            stock(self, state, hook)

    @_around(ddp, patched.register_builtin_hook.name)
    def register_builtin_hook(stock: Any, self: Any, comm_hook_type: Any) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        hook = getattr(default_hooks, f"{comm_hook_type.name.lower()}_hook")
        register_hook(lambda *_: stock(self, comm_hook_type), self, self.process_group, hook)


def _patch_backend(module: ModuleType) -> None:
    """Where torch has no NCCL, a program that names it could not have started at all."""
    if not module.is_available() or module.is_nccl_available():
        return

    @_around(module, "init_process_group")
    def start_group(stock: Any, backend: Any = None, *args: Any, **kwargs: Any) -> None:
        from lightning_rtx._comm import usable_backend

        stock(backend and usable_backend(backend), *args, **kwargs)
