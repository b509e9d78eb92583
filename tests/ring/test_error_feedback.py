import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from lightning_rtx.testing import spawn
from tests.compare import assert_same_on_all_ranks, bits, error, gathered, noise, true_mean
from tests.elastic.kit import DATA, CrashAt, train
from tests.ring import each_algorithm
from tests.versions import WEIGHTS_ONLY

FEEDBACK = {"compression": "int4", "error_feedback": True}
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
def test_the_residuals_are_exactly_what_is_owed(rank, device, algorithm):
    weights, state = descend(rank, device, 5, ring=FEEDBACK | {"algorithm": algorithm})
    ranks = gathered(state["residuals"][rank])
    owed = sum(theirs["0.weights.0"] for theirs in ranks).view(SHAPES[0]) / 3
    assert error(weights[0].cpu() - owed, -5 * true_mean(lambda r: noise(r, *SHAPES[0]))) < 1e-5


@pytest.mark.ranks(2)
def test_a_skipped_step_and_speed_settings_leave_the_same_bits(rank, device):
    expected = bits(descend(rank, device, 4)[0])
    assert bits(descend(rank, device, 6, bad=(0, 3))[0]) == expected
    other = FEEDBACK | {"overlap": False, "buffer_size": 1, "streams": 3}
    assert bits(descend(rank, device, 4, ring=other, ddp={"bucket_cap_mb": 0.01})[0]) == expected


@pytest.mark.ranks(2)
def test_an_unlinked_ring_is_refused_and_all_reduce_warns(rank):
    model = DistributedDataParallel(Steady())
    with rtx.Ring(**FEEDBACK) as ring:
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
        return len(ranks), sum(theirs["0.net.0.weight"] for theirs in ranks) / len(ranks)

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
