import contextlib
import copy
import gc
import math

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from lightning_rtx._compat.modules import tensors_in
from lightning_rtx.testing import spawn
from tests.compare import assert_same_on_all_ranks, bits, error, gathered, noise, true_mean
from tests.elastic.kit import DATA, CrashAt, train
from tests.harness import accelerator_for, fabric_for, sharded
from tests.harness.frameworks import on_machines_of
from tests.ring import each_algorithm
from tests.versions import WEIGHTS_ONLY

FEEDBACK = {"compression": "int4", "error_feedback": True}
INT2 = {"compression": "int2"}
SHAPES = [(130, 140), (200,), (300, 64)]


class Steady(nn.Module):
    """Its gradient never changes, so without feedback the same error adds up."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in SHAPES)

    def forward(self, rank):
        return sum((w * noise(rank, *w.shape).to(w.device)).sum() for w in self.weights)


def descend(rank, device, steps, bad=(), passes=1, num_items=None, ring=FEEDBACK, ddp=None, **amp):
    model = DistributedDataParallel(Steady().to(device), **ddp or {})
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with rtx.Ring(**ring) as ring:
        ring.attach(model)
        scaler = rtx.LossScaler(ring=ring, **amp)
        for step in range(steps):
            optimizer.zero_grad()
            for _ in range(passes):
                loss = model(rank) * (math.inf if step in bad and rank == 1 else 1)
                scaler.scale(loss / (1 if num_items else passes), num_items).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same_on_all_ranks(model.parameters())
    return list(model.parameters()), scaler.state_dict()


def drift(weights, steps):
    means = [true_mean(lambda rank, shape=shape: noise(rank, *shape)) for shape in SHAPES]
    return max(error(found, -steps * mean) for found, mean in zip(weights, means, strict=True))


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize(
    "settings",
    [
        {"enable": False},
        {"enable": False, "num_items": 4096, "passes": 2},
        {"incr_every_n_steps": 2, "incr_ratio": 3, "init_loss_scaling": 1},
    ],
)
def test_errors_do_not_add_up(rank, device, settings):
    assert drift(descend(rank, device, 20, ring={"compression": "int4"}, **settings)[0], 20) > 0.1
    assert drift(descend(rank, device, 20, **settings)[0], 20) < 0.02


@pytest.mark.ranks(3)
@each_algorithm
def test_the_residuals_are_what_is_owed(rank, device, algorithm):
    weights, state = descend(rank, device, 5, ring=FEEDBACK | {"algorithm": algorithm})
    ranks = gathered(state["residuals"][rank])
    owed = sum(theirs["0.weights.0"].double() for theirs in ranks).view(SHAPES[0]) / 3
    expected = -5 * true_mean(lambda r: noise(r, *SHAPES[0]))
    # In bf16, each step's residual is itself off by up to 2**-9.
    assert error(weights[0].cpu() - owed, expected) < 0.01 * error(weights[0], expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ring", [INT2, FEEDBACK], ids=["int2", "int4"])
def test_a_skipped_step_and_speed_settings_leave_the_same_bits(rank, device, ring):
    expected = bits(descend(rank, device, 4, ring=ring)[0])
    assert bits(descend(rank, device, 7, bad=(0, 2, 3), ring=ring)[0]) == expected
    other = ring | {"overlap": False, "buffer_size": 1, "streams": 3}
    assert bits(descend(rank, device, 4, ring=other, ddp={"bucket_cap_mb": 0.01})[0]) == expected


@pytest.mark.ranks(2, 4)
@each_algorithm
def test_int2_has_feedback_unless_that_is_turned_off(rank, device, algorithm):
    ring = INT2 | {"algorithm": algorithm}
    plain = drift(descend(rank, device, 20, ring=ring | {"error_feedback": False})[0], 20)
    assert drift(descend(rank, device, 20, ring=ring)[0], 20) < plain / 2


def tensor_bytes():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_residuals_take_the_gradients_memory_in_a_step_and_on_a_card_half_between(
    rank, device, dtype
):
    def held(feeds_back):
        layers = nn.Sequential(*(nn.Linear(256, 256, bias=False, dtype=dtype) for _ in range(4)))
        model, before = (
            DistributedDataParallel(layers.to(device), bucket_cap_mb=0.2),
            tensor_bytes(),
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with rtx.Ring(**INT2, error_feedback=feeds_back) as ring:
            ring.attach(model)
            scaler = rtx.LossScaler(ring=ring, enable=False)
            for _ in range(3):
                scaler.scale(model(noise(rank, 2, 256, dtype=dtype).to(device)).sum()).backward()
                in_step = tensor_bytes()
                scaler.step(optimizer)
                scaler.update()
            return torch.tensor([in_step, tensor_bytes()]) - before

    shares = (held(True) - held(False)) / (4 * 256 * 256 * dtype.itemsize)
    assert shares.tolist() == pytest.approx([1, 1 if device == "cpu" else 0.5], abs=0.01)


def under_fabric(rank, config, device, steps=20):
    with fabric_for(rtx.fabric.RTXStrategy(config), device) as fabric:
        module = Steady()
        model, optimizer = fabric.setup(module, torch.optim.SGD(module.parameters(), 1.0))
        for _ in range(steps):
            optimizer.zero_grad()
            fabric.backward(model(rank).float())
            optimizer.step()
    assert_same_on_all_ranks(module.parameters())
    return list(module.parameters())


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("degree", [2, 4])
def test_errors_do_not_add_up_in_a_hierarchy(rank, stage, degree):
    config = sharded(stage, degree=degree, enable_hierarchical_comm=True) | {"ring": FEEDBACK}
    with on_machines_of(2):
        assert drift(under_fabric(rank, config, "cpu"), 20) < 0.02


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_errors_of_half_gradients_add_up_slowly(rank, device, dtype):
    amp = {"enable": True, "dtype": dtype, "level": "o2", "init_loss_scaling": 64}
    assert drift(under_fabric(rank, {"amp": amp, "ring": FEEDBACK}, device), 20) < 0.03


def weighted(rank, counts):
    """Give each step's gradient of the first weight, where the ranks have these `num_items`."""
    model, found = DistributedDataParallel(Steady()), []
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with rtx.Ring(**INT2) as ring:
        ring.attach(model)
        scaler = rtx.LossScaler(ring=ring, enable=False)
        for each in counts:
            optimizer.zero_grad()
            scaler.scale(model(0), each[rank]).backward()
            scaler.step(optimizer)
            scaler.update()
            found.append(model.module.weights[0].grad.clone())
    return found


@pytest.mark.ranks(2)
def test_unequal_weights_do_not_magnify_the_residuals(rank):
    truth = noise(0, *SHAPES[0])
    uneven = weighted(rank, [(900, 300)] * 20)
    assert error(sum(uneven) / 20, truth) < 0.2
    after_a_heavy_step = weighted(rank, [(1e6, 1e6)] * 3 + [(1, 1)])[-1]
    assert error(after_a_heavy_step, truth) < 3


@pytest.mark.ranks(2)
def test_of_two_optimizers_in_one_bucket_only_the_skipped_one_loses_its_errors(rank):
    def train(bad_step):
        model = DistributedDataParallel(Steady())
        first, _, last = model.parameters()
        optimizers = [torch.optim.SGD([each], 1.0) for each in (first, last)]
        with rtx.Ring(**INT2) as ring:
            ring.attach(model)
            scaler = rtx.LossScaler(ring=ring, enable=False)
            for step in range(4):
                model.zero_grad()
                spoiled = first.sum() * (math.inf if step == bad_step else 0)
                scaler.scale(model(rank) + spoiled).backward()
                for optimizer in optimizers:
                    scaler.step(optimizer)
                scaler.update()
        return bits([first]), bits([last])

    clean, early, late = train(None), train(1), train(3)
    assert early == late
    assert (early[0] == clean[0], early[1] == clean[1]) == (False, True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fields", [INT2, FEEDBACK], ids=["int2", "int4"])
def test_an_unlinked_ring_is_refused_and_all_reduce_warns(rank, fields):
    model = DistributedDataParallel(Steady())
    with rtx.Ring(**fields) as ring:
        with pytest.warns(UserWarning, match="keeps no residuals"):
            ring.all_reduce(torch.ones(3))
        ring.attach(model)
        with pytest.raises(rtx.ConfigError, match=r"LossScaler\(ring=ring\)"):
            model(rank).backward()


def elastic(path, stop=None, resume=None, device="cpu"):
    return train(
        device,
        loader=DataLoader(DATA, 2, shuffle=True),
        callbacks=[CrashAt(*stop, path)] if stop else [],
        strategy=rtx.RTXStrategy({"ring": FEEDBACK}),
        fit={"ckpt_path": resume, **WEIGHTS_ONLY},
    )[0]


@pytest.mark.ranks(2)
def test_a_resumed_run_goes_on_bit_for_bit(device, tmp_path):
    elastic(path := tmp_path / "run.ckpt", ("on_train_batch_end", 7), device=device)
    found, expected = elastic(None, resume=path, device=device), elastic(None, device=device)
    assert bits(found.parameters()) == bits(expected.parameters())


def leg(rank, *args):
    elastic(*args)


def test_on_another_world_size_what_is_owed_is_kept(tmp_path):
    def owed(path):
        ranks = torch.load(path, weights_only=True)["RTXPrecision"]["residuals"]
        return len(ranks), sum(theirs["0.net.0.weight"].float() for theirs in ranks) / len(ranks)

    spawn(leg, 2, first := tmp_path / "2.ckpt", ("on_train_batch_end", 6))
    spawn(leg, 3, second := tmp_path / "3.ckpt", ("on_train_start", 1), first)
    (two, before), (three, after) = owed(first), owed(second)
    assert (two, three) == (2, 3)
    assert before.any()
    assert error(after, before) < 1e-6


@pytest.mark.ranks(2)
def test_a_scalers_own_state_holds_its_ranks_residuals(rank):
    state = descend(rank, "cpu", 2)[1]
    scaler = rtx.LossScaler()
    scaler.load_state_dict(copy.deepcopy(state))
    found, expected = (each["residuals"][rank].values() for each in (scaler.state_dict(), state))
    assert bits(found) == bits(expected)
    with pytest.warns(UserWarning, match="lacks some ranks' residuals"):
        scaler.load_state_dict(gathered(state)[1 - rank])


@pytest.mark.ranks(2)
def test_after_a_load_of_one_ranks_residuals_all_ranks_can_save_together(rank, tmp_path):
    with fabric_for(rtx.fabric.RTXStrategy({"ring": INT2})) as fabric:
        module = Steady()
        model, optimizer = fabric.setup(module, torch.optim.SGD(module.parameters(), 1.0))
        first = gathered(descend(rank, "cpu", 2)[1])[0]
        with pytest.warns(UserWarning, match="lacks some") if rank else contextlib.nullcontext():
            fabric.strategy.precision.scaler.load_state_dict(first)
        fabric.save(path := tmp_path / "run.ckpt", {"model": model, "optimizer": optimizer})
    saved = bits(tensors_in(torch.load(path, weights_only=True)))
    assert set(bits(first["residuals"][0].values())) <= set(saved)


class Layers(nn.Sequential):
    """It can leave its fifth layer out."""

    def __init__(self):
        super().__init__(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(6)))

    def forward(self, hidden, skips=False):
        for block in self:
            hidden = hidden if skips and block is self[4] else block(hidden)
        return hidden.square().mean()


def sharded_bits(rank, device, stage, *, evaluates=False, skips=False, bucket_mb=None):
    config = sharded(stage) | {"ring": INT2 | {"bucket_mb": bucket_mb}}
    with accelerator_for(config, device) as accelerator:
        torch.manual_seed(0)
        module = Layers()
        model, optimizer = accelerator.prepare(module, torch.optim.SGD(module.parameters(), 1.0))
        for step in range(7):
            inputs = noise(10 * step + rank, 8, 64).to(accelerator.device)
            accelerator.backward(model(inputs, skips and step == 4))
            optimizer.step()
            optimizer.zero_grad()
            if evaluates and step == 4:
                with torch.no_grad():
                    model(inputs)
                accelerator.wait_for_everyone()
        return bits(accelerator.get_state_dict(model).values())


@pytest.mark.ranks(2)
def test_an_evaluation_in_stage_3_leaves_the_residuals_alone(rank, device):
    assert sharded_bits(rank, device, 3, evaluates=True) == sharded_bits(rank, device, 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_buckets_change_no_bit_when_a_step_leaves_a_layer_out(rank, device, stage):
    found = [sharded_bits(rank, device, stage, skips=True, bucket_mb=mb) for mb in (0.01, 0.03, 9)]
    assert found[0] == found[1] == found[2]
