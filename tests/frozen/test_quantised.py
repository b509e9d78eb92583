"""Quantised weights are offloaded, or cut among the cards in stage 3, as plain bytes."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing

from lightning_rtx._params.frozen.models import storages_of
from lightning_rtx._params.sharded_tensor import ShardedTensor
from tests.front_ends.test_scenarios import through
from tests.frozen.models import Base, assert_same_bits, frozen, job, running
from tests.harness import exact, loops, sharded

bnb = pytest.importorskip("bitsandbytes")
pytestmark = [pytest.mark.filterwarnings("ignore:::bitsandbytes")]


class Packed(torch.Tensor):
    """It is built as torchao's tensors are: a shell around integers and their scales."""

    def __new__(cls, integers, scales):
        return cls._make_wrapper_subclass(cls, integers.shape, device=integers.device)

    def __init__(self, integers, scales):
        self.integers, self.scales = integers, scales

    def __tensor_flatten__(self):
        return ["integers", "scales"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(**inner)

    def dense(self):
        return self.integers * self.scales

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            return func(args[0], args[1].dense(), *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        parts = args[0].integers, args[0].scales
        if func is torch.ops.aten._to_copy.default:
            return cls(*(part.to(kwargs["device"], copy=True) for part in parts))
        assert func is torch.ops.aten.detach.default, func
        return return_and_correct_aliasing(func, args, kwargs, cls(*map(func, parts)))


def packed(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    scales = layer.weight.detach().abs().amax(1, keepdim=True) / 127
    integers = (layer.weight.detach() / scales).round().to(torch.int8)
    layer.weight = nn.Parameter(Packed(integers, scales), requires_grad=False)
    return layer


LAYERS = {
    "nf4": partial(
        bnb.nn.Linear4bit, quant_type="nf4", compress_statistics=False, compute_dtype=torch.float32
    ),
    "fp4, nested": partial(bnb.nn.Linear4bit, compute_dtype=torch.float32),
    "int8": partial(bnb.nn.Linear8bitLt, has_fp16_weights=False),
    "a wrapper": packed,
}


def losses_and_adapters(config, device, layer, reentrant=None):
    make = partial(Base, 3, 192, linear=LAYERS[layer], reentrant=reentrant)
    with running(config, device, make, mixed_precision="bf16") as run:
        found = {f"loss {step}": run.step() for step in range(3)}
        weight = run.net.blocks[1].narrow.weight
        away = sum(storage.nbytes for storage in storages_of(weight))
        trained = {n: p.detach() for n, p in run.net.named_parameters() if p.requires_grad}
        assert not any(isinstance(p, ShardedTensor) for p in trained.values())
        return found | trained, away / (192 * 384)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("layer", "size"), [("nf4", 0.5625), ("fp4, nested", 0.5), ("int8", 1)])
def test_a_quantised_base_and_its_scales_are_offloaded(layer, size, device):
    found, bytes_for_a_value = losses_and_adapters(frozen(), device, layer)
    assert bytes_for_a_value == size
    assert_same_bits(found, losses_and_adapters(exact(), device, layer)[0])


@pytest.mark.ranks(1)
def test_the_tensors_inside_a_wrapper_are_offloaded(nccl_device):
    """On a CPU, the resident run would have DDP, whose broadcast this wrapper cannot take."""
    test_a_quantised_base_and_its_scales_are_offloaded("a wrapper", 1, nccl_device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_stage_3_cuts_a_quantised_base_and_leaves_its_adapters_whole(layer, reentrant, device):
    config = sharded(3, enable_overlap=True)
    found, bytes_for_a_value = losses_and_adapters(config, device, layer, reentrant)
    assert bytes_for_a_value >= 0.5
    expected, _ = losses_and_adapters(frozen(sharded(2)), device, layer, reentrant)
    assert_same_bits(found, expected)


@pytest.mark.ranks(2)
@through(loops.trainer, loops.fabric)
@pytest.mark.parametrize("config", [frozen(), sharded(3)], ids=["offloaded", "stage 3"])
def test_a_4_bit_base_is_saved_whole_with_an_8_bit_optimizer(run, config, device):
    def make():
        torch.manual_seed(0)  # DDP would broadcast the weights, and not their scales
        return Base(3, 192, linear=LAYERS["nf4"])

    optimizer = partial(bnb.optim.AdamW8bit, lr=1e-2) if device == "cpu" else torch.optim.AdamW
    expected = run(job(make, optimizer=optimizer), exact(), device).weights
    assert_same_bits(run(job(make, optimizer=optimizer), config, device).weights, expected)


@pytest.mark.ranks(2)
def test_in_stage_3_one_rank_reads_and_evaluates_a_quantised_base_alone(rank, device):
    results = []
    for config in (frozen(sharded(2)), sharded(3)):
        with running(config, device, partial(Base, 3, 192, linear=LAYERS["nf4"])) as run:
            run.step()
            found = {}
            if rank == 0:
                weight = run.net.blocks[1].narrow.weight
                found["weight"] = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
                with torch.no_grad():
                    found["output"] = run.net(run.batch())
            run.accelerator.wait_for_everyone()
            results.append(found | {"loss": run.step()})
    assert_same_bits(*results)


@pytest.mark.ranks(2)
def test_in_stage_3_a_load_is_kept_and_takes_no_host_memory_unless_it_differs(device):
    with running(sharded(3), device, partial(Base, 3, 192, linear=LAYERS["nf4"])) as run:
        same, other = (block.narrow.weight for block in run.net.blocks[:2])
        values = same.detach().clone()
        for weight in (same, other):
            weight.data.copy_(values)
        run.step()
        assert [storages_of(weight)[0].host is None for weight in (same, other)] == [True, False]
        assert torch.equal(other, values)
