"""The checkpoints that releases wrote resume rightly."""

from functools import partial

import pytest
import torch
from torch.optim import SGD
from torch.utils.data import default_collate

from lightning_rtx.testing import spawn
from tests.compare import error
from tests.harness import Job, one_process
from tests.release import jobs

pytestmark = pytest.mark.parametrize("release", jobs.RELEASES, ids=lambda path: path.name)

# The scale is 512 at the save. It doubles after three clean steps, and two overflows quarter it.
SCALES_AFTER_THE_SAVE = {
    jobs.EARLY: [512, 1024, 1024, 1024, 2048, 2048],
    jobs.AROUND_THE_SAVE: [128, 128, 128, 256, 256, 256],
}
START = jobs.flat(jobs.Net().state_dict())


def unbroken_run(skipped):
    job = Job(
        jobs.Net, lambda net, batch, *_: net(**batch)["loss"], partial(SGD, lr=0.1, momentum=0.5)
    )
    steps = map(default_collate, jobs.global_batches())
    return jobs.flat(one_process(job, steps=steps, skipped=skipped).state_dict())


@pytest.mark.ranks(2, 1)
@pytest.mark.parametrize("name", jobs.EXACT_JOBS)
def test_an_fp16_run_ends_where_one_process_does(release, name, tmp_path):
    job = jobs.EXACT_JOBS[name]
    run = job.run(release / name, tmp_path)
    assert run.scales == SCALES_AFTER_THE_SAVE[job.overflows]
    assert run.skipped_steps == len(job.overflows)
    assert error(run.weights - START, unbroken_run(job.overflows) - START) < 3e-3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", jobs.LOSSY_JOBS)
def test_a_run_with_residuals_and_ranges_ends_where_the_unbroken_one_did(release, name, tmp_path):
    run = jobs.LOSSY_JOBS[name].run(release / name, tmp_path)
    unbroken = torch.load(release / "final_weights.pt")[name]
    assert error(run.weights - START, unbroken - START) < 3e-3


def resume_with_a_fine_codec(rank, release, scratch):
    ring = {"compression": "fp16", "error_feedback": True}
    names = "trainer_feedback_qat", "fabric_feedback_qat"
    return [jobs.LOSSY_JOBS[name].run(release / name, scratch, ring=ring).weights for name in names]


def test_residuals_and_ranges_carry_over_to_another_world_size(release, tmp_path):
    """With int4 the rounding of the later steps would depend on the world size."""
    two, three = (spawn(resume_with_a_fine_codec, size, release, tmp_path)[0] for size in (2, 3))
    for expected, found in zip(two, three, strict=True):
        assert error(found - START, expected - START) < 3e-3
