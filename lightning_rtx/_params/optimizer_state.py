"""Keep this rank's rows of an optimizer's state where it steps, and save and load it whole."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rtx._comm import Communicator
from lightning_rtx._compat.modules import map_tensors
from lightning_rtx._errors import ConfigError
from lightning_rtx._params.collecting import collect_states
from lightning_rtx._params.masters import Masters
from lightning_rtx._params.shard_lender import ShardLender

_SHARD_KEY = "lightning_rtx_shard"
"""In the `state_dict` of a sharded optimizer: the rank and the degree."""


class OptimizerStates:
    """The state stays under the model's parameters, in the user's own optimizer."""

    def __init__(self, masters: Masters, world: Communicator) -> None:
        self.unadmitted: set[Tensor] = set()
        """The parameters of the run's models that no optimizer has named yet."""
        self.needing_whole: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """The optimizers whose update of a row depends on the rest of its tensor."""
        self.after_dealing: Callable[[], None] = lambda: None
        """It is called when parameters have got an owner for all of their rows."""
        self._masters, self._world = masters, world

    def shard_state(self, optimizer: Optimizer, check: Callable[[], None] = lambda: None) -> None:
        """Keep only this rank's shards of the masters and the state of its new parameters.

        `check` is called once the shards are known, and before any is copied.
        """
        groups = {p: group for group in optimizer.param_groups for p in group["params"]}
        if not (new := [p for p in groups if p in self.unadmitted]):
            return
        self.unadmitted.difference_update(new)
        partition = self._masters.partition
        whole = [p for p in new if not partition.is_sharded(p)]
        partition.assign_owners(whole, keeps_whole=optimizer in self.needing_whole)
        if optimizer in self.needing_whole:
            self.after_dealing()
        check()
        self._masters.keep_own_rows(whole)
        for parameter in new:
            if state := self._cut(parameter, optimizer.state.pop(parameter, {}), is_shard=False):
                optimizer.state[parameter] = self._placed(parameter, state, groups[parameter])

    def register_hooks(self, optimizer: Optimizer) -> None:
        """Let the optimizer load the state of a run with any sharding and any level."""
        loaded: dict[Tensor, dict[str, Any]] = {}

        def take_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            # torch would cast it to the type of the half weights, and move all of it to the card.
            self.shard_state(optimizer)
            is_shard = self._is_local_shard(saved)
            keys = (key for group in saved["param_groups"] for key in group["params"])
            given = (p for group in optimizer.param_groups for p in group["params"])
            rest = dict(saved["state"])
            loaded.clear()
            for key, parameter in zip(keys, given, strict=False):  # torch compares the lengths
                loaded[parameter] = self._cut(parameter, rest.pop(key, {}), is_shard=is_shard)
            return saved | {"state": rest}

        def put_state(optimizer: Optimizer) -> None:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if state := loaded.pop(parameter, None):
                        optimizer.state[parameter] = self._placed(parameter, state, group)

        def mark(_: Optimizer, saved: dict[str, Any]) -> None:
            degree = self._masters.partition.degree
            if degree > 1:
                saved[_SHARD_KEY] = self._world.rank, degree

        optimizer.register_load_state_dict_pre_hook(take_state)
        optimizer.register_load_state_dict_post_hook(put_state)
        optimizer.register_state_dict_post_hook(mark)

    def drop_others(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
        """Free what a `load_state_dict` without hooks has loaded for other ranks' parameters."""
        for parameter in parameters:
            if parameter in optimizer.state and self._masters.rows_of(parameter) is None:
                del optimizer.state[parameter]

    def whole(
        self, optimizer: Optimizer, *, is_wanted: bool, lender: ShardLender | None = None
    ) -> dict[str, Any]:
        """Gather the `state_dict` of an unsharded run. A rank that does not want it only sends.

        A rank that is alone gives the `lender`.
        """
        saved = optimizer.state_dict()
        _, degree = saved.pop(_SHARD_KEY, (0, 1))
        if degree == 1:
            return saved
        groups = zip(saved["param_groups"], optimizer.param_groups, strict=True)
        keys = {k: p for a, b in groups for k, p in zip(a["params"], b["params"], strict=True)}
        rest = dict(saved["state"])
        held = {key: rest.pop(key) for key in keys if key in rest}
        mine = {k: state for k, state in held.items() if self._masters.rows_of(keys[k]) is not None}
        if lender is None:
            shapes = {key: parameter.shape for key, parameter in keys.items()}
            state = collect_states(self._world, mine, shapes, degree, is_wanted=is_wanted)
        else:
            state = lender.fetch_states(optimizer, mine, keys) if is_wanted else {}
        return saved | {"state": state | rest}

    def _is_local_shard(self, saved: Mapping[str, Any]) -> bool:
        degree = self._masters.partition.degree
        if _SHARD_KEY in saved and (degree == 1 or saved[_SHARD_KEY] != (self._world.rank, degree)):
            raise ConfigError(
                f"This optimizer state is only the shard of rank {saved[_SHARD_KEY][0]}. Save "
                "through the Trainer, Fabric or the prepared optimizer, which gather all of it."
            )
        return _SHARD_KEY in saved

    def _cut(
        self, parameter: Tensor, state: Mapping[str, Any], *, is_shard: bool
    ) -> dict[str, Any]:
        def cut(value: Tensor) -> Tensor | None:
            is_whole = not is_shard and value.shape == parameter.shape
            return self._masters.partition.shard_of(parameter, value) if is_whole else value

        return {} if self._masters.rows_of(parameter) is None else map_tensors(cut, dict(state))

    def _placed(self, parameter: Tensor, state: dict[str, Any], group: Mapping[str, Any]) -> Any:
        masters, device = self._masters, self._masters.device_of(parameter)
        is_cut = masters.partition.splits_tensors

        def place(value: Tensor) -> Tensor:
            dtype = masters.dtype_of(parameter) if value.is_floating_point() else value.dtype
            layout = torch.contiguous_format if is_cut else torch.preserve_format
            return value.to(device, dtype, copy=True, memory_format=layout)

        placed = map_tensors(place, state)
        count = state.get("step")
        if isinstance(count, Tensor):
            is_beside = group.get("fused") or group.get("capturable")
            placed["step"] = count.to(device if is_beside else "cpu", copy=True)
        return placed
