"""What the other tests take for granted of a loop. A new loop must pass these."""

from dataclasses import replace

import pytest
import torch

from tests.harness import EXACT, Job, assert_close, comparing_replicas, one_process, sharded
from tests.harness.matrix import WHOLE_CONFIG_LOOPS

pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("run", WHOLE_CONFIG_LOOPS)]


def test_watch_sees_each_step_with_its_gradients(run):
    def watch(net, _):
        found.append(net.positions.grad.clone())

    found, expected, job = [], [], Job(steps=range(2), accumulation=2, clip=0.05, watch=watch)
    run(job, EXACT)
    one_process(job, before_step=lambda net: expected.append(net.positions.grad.clone()))
    assert len(found) == 2
    torch.testing.assert_close(found, expected)


def test_a_resumed_job_has_the_right_weights_only_from_its_checkpoint(run):
    first = run(Job(steps=range(1)), EXACT)
    job = Job(steps=range(1, 2), resume=first.checkpoint)
    assert not job.build(0).positions.equal(replace(job, resume=None).build(0).positions)
    assert_close(run(job, EXACT).weights, one_process(Job(steps=range(2))), 1e-4)


def test_replicas_that_drift_during_a_sharded_run_are_caught(run, rank):
    def drift(net, _):
        net.blocks[0].gain.data += rank * 1e-6

    with pytest.raises(AssertionError):
        run(comparing_replicas(Job(steps=range(1), watch=drift)), sharded(1))
