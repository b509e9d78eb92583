"""What Windows, macOS and older frameworks need, as far as Linux can show it."""

import contextlib
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils._pytree import tree_map_only

import lightning_rtx as rtx
from lightning_rtx._comm import Communicator
from lightning_rtx._session import World
from tests.harness import fresh_accelerate


class OnCard(torch.Tensor):
    """A tensor that is not on the host, and that gloo refuses."""

    @staticmethod
    def __new__(cls, values):
        return cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="meta")

    def __init__(self, values):
        self.values = values

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        assert op.namespace == "aten", f"{op} has got a card's tensor"
        found = op(*tree_map_only(OnCard, lambda each: each.values, args), **kwargs or {})
        if op is torch.ops.aten.copy_.default:
            return args[0]
        return found if "device" in (kwargs or {}) else OnCard(found)


@pytest.mark.ranks(2)
def test_no_collective_gives_gloo_a_cards_tensor(rank):
    def mine():
        return OnCard(torch.full((3,), rank + 1.0))

    comm = Communicator.of()
    with pytest.raises((AssertionError, RuntimeError)):
        dist.all_reduce(mine())
    comm.all_reduce(total := mine())
    comm.broadcast(first := mine())
    comm.broadcast_coalesced(firsts := [mine(), mine()])
    found = [each.values[0].item() for each in (total, first, *firsts)]
    assert found == [3, 1, 1, 1]
    assert [part.device.type for part in comm.all_gather(mine())] == ["meta"] * 2


@pytest.mark.parametrize("kind", [rtx.RTXStrategy, rtx.fabric.RTXStrategy])
@pytest.mark.parametrize(("has_nccl", "chosen"), [(True, "nccl"), (False, "gloo")])
def test_cards_get_gloo_where_there_is_no_nccl(kind, has_nccl, chosen):
    strategy = kind(parallel_devices=[torch.device("cuda", 0)])
    with mock.patch.object(dist, "is_nccl_available", return_value=has_nccl):
        assert strategy._get_process_group_backend() == chosen


def test_accelerate_gets_gloo_where_there_is_no_nccl():
    with (
        fresh_accelerate(),
        mock.patch.object(dist, "is_nccl_available", return_value=False),
        mock.patch.object(torch.cuda, "is_available", return_value=True),
        mock.patch.object(Accelerator, "__init__", side_effect=StopIteration) as stock,
        contextlib.suppress(StopIteration),
    ):
        rtx.accelerate.RTXAccelerator()
    assert [each.backend for each in stock.call_args.kwargs["kwargs_handlers"]] == ["gloo"]


def test_mps_is_refused_by_name():
    with pytest.raises(rtx.ConfigError, match="MPS"):
        World(device=torch.device("mps"))


@pytest.mark.ranks(1)
def test_a_feature_that_needs_a_later_version_is_refused_with_that_version():
    config = {"amp": {"enable": True, "level": "o2"}}
    with (
        mock.patch.object(torch, "__version__", "2.9.1+cu128"),
        pytest.raises(rtx.ConfigError, match=r"'o2' .* needs torch 2\.10 or later, .* 2\.9\.1"),
    ):
        L.Fabric(strategy=rtx.fabric.RTXStrategy(config), accelerator="cpu", devices=1).launch()
    kind = rtx.transformers.RTXTrainer
    with (
        mock.patch("transformers.__version__", "4.46.3"),
        pytest.raises(rtx.ConfigError, match=r"needs transformers 4\.57 or later"),
    ):
        kind()
