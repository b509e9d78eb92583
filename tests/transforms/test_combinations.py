"""Settings that are drawn at random all act together, or the run is refused by name."""

import itertools
import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import lightning_rtx as rtx
from lightning_rtx._params import offload
from tests.compare import bits, error, gathered
from tests.harness import Job, exact, loops, one_process
from tests.local_steps.test_algorithm import DATA, sample_loss, untied

RANKS, BATCH, OVERFLOWS, SCALE = 3, 12, (1, 3), 256
CHOICES = {
    "loop": ["trainer", "fabric", "accelerate", "transformers"],
    "algorithm": ["ring", "direct"],
    "codec": ["none", "int8", "int8 with feedback"],
    "shares": [None, (1, 2, 3), "auto"],
    "recover_oom": [False, True],
    "stage": [0, 1, 2, 3],
    "param_compression": ["none", "int8", "int4"],
    "offload": [False, True],
    "local_steps": [False, True],
    "level": [None, "o1", "o2"],
    "consecutive_overflows": [False, True],
    "recompute": [False, True],
}


def refused(drawn):
    """The settings of which the error may name one. The docs list each of these refusals."""
    stage = drawn["stage"]
    conflicts = {
        "local_steps": drawn["local_steps"] and stage,
        "shares": drawn["shares"] == "auto" and stage > 1,
        "recover_oom": drawn["recover_oom"] and stage > 1,
        "param_compression": drawn["param_compression"] == "int4" and stage == 3,
    }
    return [name for name, holds in conflicts.items() if holds]


def pairs(drawn):
    return {(pair, bool(refused(drawn))) for pair in itertools.combinations(drawn.items(), 2)}


def draws():
    """Pick among seeded draws until each pair of values has trained, or has been refused."""
    generator = random.Random(0)
    pool = [{name: generator.choice(each) for name, each in CHOICES.items()} for _ in range(1000)]
    pool = [(drawn, pairs(drawn)) for drawn in pool]
    left = {each for _, theirs in pool for each in theirs if not each[1]}
    left |= {each for _, theirs in pool for each in theirs if (each[0], False) not in left}
    while left:
        drawn, covered = max(pool, key=lambda each: len(each[1] & left))
        left -= covered
        yield drawn


def config_of(drawn):
    codec, _, feedback = drawn["codec"].partition(" ")
    shares = list(drawn["shares"]) if isinstance(drawn["shares"], tuple) else drawn["shares"]
    amp = {"init_loss_scaling": SCALE, "consecutive_overflows": drawn["consecutive_overflows"]}
    # Averaging the weights after each step of SGD is averaging the gradients.
    averaging = {"every": 1, "outer_lr": 1, "outer_momentum": 0}
    sharding = {"stage": drawn["stage"], "param_compression": drawn["param_compression"]}
    return exact(
        ring={
            "algorithm": drawn["algorithm"],
            "compression": codec,
            "error_feedback": bool(feedback),
        },
        elasticity={
            "enabled": True,
            "global_batch_size": BATCH,
            "shares": shares,
            "recover_oom": drawn["recover_oom"],
        },
        sharding={"enable": True, **sharding} if drawn["stage"] else {},
        offload={"enable": drawn["offload"]},
        local_steps={"enable": drawn["local_steps"], **averaging},
        amp={"enable": True, "level": drawn["level"], **amp} if drawn["level"] else {},
        recompute={"enable": drawn["recompute"]},
    )


class Probe:
    """Lets gradients overflow and memory run out, and notes what shows that a setting acts."""

    def __init__(self, rank, drawn):
        self.rank, self.drawn, self.step, self.has_run_out = rank, drawn, 0, False
        self.samples, self.gradients = 0, None

    def loss(self, net, batch, *_):
        size = len(batch["inputs"])
        if (
            self.drawn["recover_oom"]
            and (self.rank, self.step) == (2, 2)
            and size > 1
            and not self.has_run_out
        ):
            self.has_run_out = True
            raise torch.OutOfMemoryError("CUDA out of memory.")
        loss = sample_loss(net, batch)
        self.samples += size * (self.step == 1)
        if self.rank == 0 and self.step in OVERFLOWS:
            loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss

    def watch(self, net, _):
        if self.step == 0 and self.drawn["stage"] < 2:
            self.gradients = bits([net.head.weight.grad])
        self.step += 1


@pytest.mark.slow
@pytest.mark.ranks(RANKS)
@pytest.mark.filterwarnings("ignore:A run of .* is too short")
@pytest.mark.parametrize(
    "drawn", list(draws()), ids=lambda drawn: " ".join(map(str, drawn.values()))
)
def test_each_setting_acts_or_is_refused(drawn, rank, device):
    probe, config = Probe(rank, drawn), config_of(drawn)
    plain = Job(untied, sample_loss, partial(torch.optim.SGD, lr=0.5), dataset=DATA, batch_size=6)
    train = partial(
        getattr(loops, drawn["loop"]), replace(plain, loss=probe.loss, watch=probe.watch)
    )
    if names := refused(drawn):
        with pytest.raises(rtx.ConfigError, match="|".join(names)):
            train(config, device)
        return
    with mock.patch.object(
        offload, "check_host_memory", wraps=offload.check_host_memory
    ) as offloaded:
        result = train(config, device)

    def moved(weights):
        return torch.cat(
            [(weights[n] - x).flatten() for n, x in plain.build(0).state_dict().items()]
        )

    rounds_weights = drawn["stage"] and drawn["param_compression"] != "none"
    is_lossy = drawn["codec"] != "none" or rounds_weights
    expected = one_process(plain, global_batch=BATCH, skipped=OVERFLOWS).state_dict()
    tolerance = 0.05 if is_lossy else 0.01 if drawn["level"] else 1e-4
    assert error(moved(result.weights), moved(expected)) < tolerance
    assert result.scaler.skipped_steps == len(OVERFLOWS)
    if drawn["level"]:
        assert (result.scaler.get_scale() == SCALE) == drawn["consecutive_overflows"]
    assert result.ring._session._models.ring.algorithm == drawn["algorithm"]
    assert (result.ring.stats.compression_ratio > 1) == bool(is_lossy)
    assert offloaded.called == drawn["offload"]
    assert any(gathered(probe.has_run_out)) == drawn["recover_oom"]
    if drawn["shares"] != "auto":
        assert gathered(probe.samples) == ([2, 4, 6] if drawn["shares"] else [4, 4, 4])
    first, *others = gathered(probe.gradients)
    assert any(theirs != first for theirs in others) == drawn["local_steps"]
