"""How often the host waits for its card in a steady step of two micro-batches."""

from unittest import mock

import pytest
from simcard import probes

from tests.harness import Job, assert_close, exact, loops, sharded
from tests.harness.models import Net, random_tokens

PARAMETERS = len(list(Net().parameters()))
WAITS = {  # a config, and the waits under the Trainer, Fabric and Accelerate
    "default": ({}, 1, 1, 1),
    "fp16": ({"amp": {"enable": True, "init_loss_scaling": 256}}, 1, 1, 1),
    "bf16 o2": ({"amp": {"enable": True, "dtype": "bf16", "level": "o2"}}, 1, 1, 1),
    "error feedback": ({"ring": {"compression": "int2"}}, 1, 1, 1),
    "stage 1": (sharded(1), 1, 1, 1),
    "stage 2": (sharded(2), 1, 1, 1),
    "stage 3": (sharded(3), 1, 1, 1),
    "local steps": ({"local_steps": {"enable": True, "every": 2}}, 3, 3, 3),
    # Each gradient and each weight goes to the host, and each weight comes back.
    "offload": ({"offload": {"enable": True}}, *(3 * PARAMETERS + n for n in (1, 1, 1))),
}
LOOPS = [loops.trainer, loops.fabric, loops.accelerate]


@pytest.mark.simulated
@pytest.mark.ranks(2)
@pytest.mark.parametrize("run", LOOPS)
@pytest.mark.parametrize("name", WAITS)
def test_a_step_waits_as_often_as_the_manual_says(name, run, rank, nccl_device):
    config, *expected = WAITS[name]
    batch, counts = random_tokens(0, rank).cuda(), []
    job = Job(
        steps=range(7),
        accumulation=2,
        micro_batch=lambda *_: batch,
        watch=lambda *_: counts.append(probes.host_waits()),
    )
    run(job, config, nccl_device)
    found = [counts[-1] - counts[-2], counts[-2] - counts[-3]]
    assert found == [expected[LOOPS.index(run)]] * 2, found


@pytest.mark.simulated
@pytest.mark.ranks(2)
def test_ranks_that_share_no_loopback_get_no_gloo_group(rank, nccl_device):
    with (
        mock.patch("lightning_rtx._comm.groups._network", return_value=rank),
        mock.patch("lightning_rtx._comm.engine.new_host_group", side_effect=AssertionError),
    ):
        found = loops.accelerate(Job(), exact(), nccl_device)
    assert_close(found.weights, loops.accelerate(Job(), exact(), nccl_device).weights)
