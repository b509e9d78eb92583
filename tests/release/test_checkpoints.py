"""The checkpoints that releases wrote resume rightly."""

import contextlib
import shutil
from functools import partial
from unittest import mock

import pytest
import torch
from torch.optim import SGD
from torch.utils.data import default_collate

from lightning_rtx._comm import engine, residuals
from lightning_rtx._comm.codecs import reference
from lightning_rtx.testing import spawn
from tests.compare import error
from tests.harness import Job, one_process
from tests.release import jobs

# The scale is 512 at the save. It doubles after three clean steps, and two overflows quarter it.
SCALES_AFTER_THE_SAVE = {
    jobs.EARLY: [512, 1024, 1024, 1024, 2048, 2048],
    jobs.AROUND_THE_SAVE: [128, 128, 128, 256, 256, 256],
}
START = jobs.flat(jobs.Net().state_dict())


def unbroken_run(job):
    plain = Job(
        jobs.Net, lambda net, batch, *_: net(**batch)["loss"], partial(SGD, lr=0.1, momentum=0.5)
    )
    batches = jobs.stream_batches() if job.is_stream else jobs.global_batches()
    net = one_process(plain, steps=map(default_collate, batches), skipped=job.overflows)
    return jobs.flat(net.state_dict())


def assert_ends_where_one_process_does(job, folder, scratch, device):
    run = job.run(folder, scratch, device)
    assert run.scales == SCALES_AFTER_THE_SAVE[job.overflows]
    assert run.skipped_steps == len(job.overflows)
    assert error(run.weights - START, unbroken_run(job) - START) < 3e-3


@pytest.mark.ranks(2, 1)
@pytest.mark.parametrize(("release", "name"), jobs.stored(jobs.EXACT_JOBS))
def test_an_fp16_run_ends_where_one_process_does(release, name, tmp_path, device):
    assert_ends_where_one_process_does(jobs.JOBS[name], release / name, tmp_path, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("release", "name"), jobs.stored(jobs.TWO_RANK_JOBS))
def test_a_run_with_shares_or_a_stream_ends_where_one_process_does(release, name, tmp_path, device):
    assert_ends_where_one_process_does(jobs.JOBS[name], release / name, tmp_path, device)


@pytest.mark.ranks(2, 1)
@pytest.mark.parametrize(("release", "name"), jobs.stored({"half_committed": jobs.HALF_COMMITTED}))
def test_a_folder_that_a_kill_left_half_committed_gives_the_later_save(
    release, name, rank, tmp_path, device
):
    assert (release / name / "model.safetensors").exists()
    assert not (release / name / "optimizer.bin").exists()
    if rank == 0:  # the load changes the folder
        shutil.copytree(release / name, tmp_path / name)
    torch.distributed.barrier()
    assert_ends_where_one_process_does(jobs.HALF_COMMITTED, tmp_path / name, tmp_path, device)


@contextlib.contextmanager
def fp32_residuals():
    """Keep them as up to 0.3.0. Any rounding of theirs sends int4 down another path."""
    with (
        mock.patch.object(engine, "kernels_for", return_value=reference.TorchKernels()),
        mock.patch.object(residuals, "residual_dtype", return_value=torch.float32),
        mock.patch.object(reference, "to_residuals", lambda values, _: values),
    ):
        yield


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("release", "name"), jobs.stored(jobs.LOSSY_JOBS))
def test_a_run_with_state_beside_the_weights_ends_where_the_unbroken_one_did(
    release, name, tmp_path
):
    """That is residuals and qat's ranges, the rounded copy of the weights, or the outer state."""
    with contextlib.nullcontext() if jobs.has(release, "0.4.0") else fp32_residuals():
        run = jobs.JOBS[name].run(release / name, tmp_path)
    unbroken = torch.load(release / "final_weights.pt")[name]
    tolerance = 1e-4 if "differences" in name else 3e-3  # a lost rounded copy is a small error
    assert error(run.weights - START, unbroken - START) < tolerance


def resume_with_a_fine_codec(rank, release, scratch):
    ring = {"compression": "fp16", "error_feedback": True}
    names = "trainer_feedback_qat", "fabric_feedback_qat"
    return [jobs.LOSSY_JOBS[name].run(release / name, scratch, ring=ring).weights for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("release", jobs.RELEASES, ids=lambda path: path.name)
def test_residuals_and_ranges_carry_over_to_another_world_size(release, tmp_path):
    """With int4 the rounding of the later steps would depend on the world size."""
    two, three = (spawn(resume_with_a_fine_codec, size, release, tmp_path)[0] for size in (2, 3))
    for expected, found in zip(two, three, strict=True):
        assert error(found - START, expected - START) < 3e-3
