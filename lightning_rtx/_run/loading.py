"""Keep a base that is larger than the card off it, while a program loads and moves its models.

Nobody knows yet what the program will freeze. So every large weight that reaches a card goes on to
host memory, and the setup of a model brings the trained ones back.
"""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from wrapt import register_post_import_hook, wrap_function_wrapper

from lightning_rtx._compat import patched
from lightning_rtx._run import INDEX_VARIABLE


class Loading:
    """Each method takes the place of a function, and is called as wrapt calls a wrapper."""

    def __init__(self, *, only_quantised: bool) -> None:
        self._only_quantised, self._depth = only_quantised, 0
        self._quantizers: set[type] = set()

    @functools.cached_property
    def _models(self) -> Any:
        """We are installed while torch is imported, which may be half way through this package."""
        from lightning_rtx._params.frozen import models

        return models

    @functools.cached_property
    def _host_memory(self) -> Any:
        """It is None where the ranks cannot find each other's weights until they are set up."""
        from lightning_rtx._params.frozen.host import Address
        from lightning_rtx._params.frozen.sharing import host_memory

        address = os.environ.get(INDEX_VARIABLE, "").split()
        return host_memory() if address and host_memory().use_index_at(Address(*address)) else None

    def _share(self, parameter: Tensor | None) -> None:
        storages = self._models.storages_of(parameter) if parameter is not None else []
        if storages and self._host_memory:
            self._host_memory.share_while_loading(storages)

    def _is_chosen(self, parameter: Tensor) -> bool:
        if not parameter.is_cuda:
            return False
        if not self._only_quantised:
            return True
        return int(os.getenv("WORLD_SIZE") or 1) > 1 and self._models.is_quantised(parameter)

    def install(self) -> None:
        # The threads of transformers would put weights on the card faster than they leave it.
        os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
        patched.convert_tensors.require()
        wrap_function_wrapper(nn.Module, patched.convert_tensors.name, self._move)
        register_module_parameter_registration_hook(self._register)
        wrappers = {
            "accelerate.utils.modeling:set_module_tensor_to_device": self._set_tensor,
            "transformers.modeling_utils:caching_allocator_warmup": _skip,
            "transformers.modeling_utils:PreTrainedModel.from_pretrained": self._load,
            "transformers.quantizers.base:HfQuantizer.preprocess_model": self._quantise,
            patched.DIFFUSERS_WARMUP: _skip,
            "diffusers.models.modeling_utils:ModelMixin.from_pretrained": self._load,
            "diffusers.quantizers.base:DiffusersQuantizer.preprocess_model": self._quantise,
        }
        for path, wrapper in wrappers.items():
            module, _, name = path.partition(":")
            register_post_import_hook(functools.partial(_wrap, name, wrapper), module)

    def _move(self, stock: Any, module: Any, args: Any, kwargs: Any) -> Any:
        """torch calls this for each submodule in turn, so one layer at a time is on the card."""
        self._depth += 1
        try:
            with self._models.offloading(module, self._is_chosen):
                moved = stock(*args, **kwargs)
        finally:
            self._depth -= 1
        self._share(next(module.parameters(recurse=False), None))
        if not self._depth and kwargs.get("recurse", True) and self._models.has_new_weights(module):
            self._models.follow_calls(module)
        return moved

    def _register(self, module: nn.Module, _: str, parameter: Tensor) -> None:
        if self._is_chosen(parameter):
            self._models.offload_parameter(parameter, module)
            self._share(parameter)

    def _offload_layer(self, model: nn.Module, tensor_name: str) -> None:
        module = model.get_submodule(tensor_name.rpartition(".")[0])
        for name, parameter in module.named_parameters(recurse=False):
            self._register(module, name, parameter)

    def _set_tensor(self, stock: Any, _: None, args: Any, kwargs: Any) -> None:
        stock(*args, **kwargs)
        given = dict(zip(("module", "tensor_name"), args, strict=False)) | kwargs
        self._offload_layer(given["module"], given["tensor_name"])

    def _load(self, stock: Any, _: type, args: Any, kwargs: Any) -> Any:
        loaded = stock(*args, **kwargs)
        self._models.follow_calls(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    def _quantise(self, stock: Any, quantizer: Any, args: Any, kwargs: Any) -> Any:
        """diffusers, and transformers before 5, put a quantised weight in its place by hand."""
        kind = type(quantizer)
        if hasattr(kind, "create_quantized_param") and kind not in self._quantizers:
            self._quantizers.add(kind)
            wrap_function_wrapper(kind, "create_quantized_param", self._set_quantised)
        return stock(*args, **kwargs)

    def _set_quantised(self, stock: Any, _: object, args: Any, kwargs: Any) -> None:
        stock(*args, **kwargs)
        given = dict(zip(("model", "param_value", "param_name"), args, strict=False)) | kwargs
        self._offload_layer(given["model"], given["param_name"])


def _skip(*_: Any) -> None:
    """The function would allocate the whole model's memory on the card, to load faster."""


def _wrap(name: str, wrapper: Callable[..., Any], module: ModuleType) -> None:
    if hasattr(module, name.partition(".")[0]):  # older versions lack the warm-ups
        wrap_function_wrapper(module, name, wrapper)
