"""What every front end must do."""

from functools import partial

import accelerate
import pytest
import torch

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks, bits
from tests.front_ends.tagging import ELASTIC, elastic, tagging
from tests.harness import EXACT, assert_close, loops, one_process
from tests.pools import on_ranks

LIGHTNING = [loops.trainer, loops.older_trainer, loops.fabric]
HUGGING_FACE = [loops.accelerate, loops.transformers]


def through(*chosen):
    return pytest.mark.parametrize("run", chosen)


every_front_end = through(*LIGHTNING, *HUGGING_FACE, loops.plain_ddp)


@pytest.mark.ranks(2)
@every_front_end
def test_two_cards_follow_one(run, device):
    for config, tolerance, ratio in [(EXACT, 1e-5, 1), ({"ring": {}}, 3e-3, 3.3)]:
        found = run(tagging(), config, device)
        assert_close(found.net, one_process(tagging(), global_batch=8), tolerance)
        assert_same_on_all_ranks(found.net.parameters())
        assert found.ring.stats.bytes_sent > 0
        assert found.ring.stats.compression_ratio == pytest.approx(ratio, rel=0.1)


@pytest.mark.ranks(2)
@every_front_end
def test_an_overflow_on_one_rank_skips_the_step_with_fused_adamw_and_clipping(run, device):
    fused = partial(torch.optim.AdamW, lr=0.1, eps=0.1, fused=True)
    job = tagging(overflow_at=2, clip=0.05, optimizer=fused)
    for amp, tolerance in [({"enable": False}, 1e-5), ({"enable": True}, 1e-4)]:
        found = run(job, {**EXACT, "amp": amp}, device)
        assert_close(found.net, one_process(job, global_batch=8, skipped=[2]), tolerance)
        assert_same_on_all_ranks(found.net.parameters())
        assert found.scaler.skipped_steps == 1
        assert found.scaler.get_scale() == (32768 if amp["enable"] else 1)


@pytest.mark.ranks(2)
@every_front_end
def test_tokens_are_weighed(run, device):
    job = tagging(counts_tokens=True, batch_size=2, accumulation=2)
    assert_close(run(job, EXACT, device).net, one_process(job, global_batch=8))


@pytest.mark.ranks(2)
@every_front_end
def test_nothing_is_divided_twice(run, device):
    job = tagging(batch_size=2, accumulation=4)
    assert_close(run(job, EXACT, device).net, run(job, None, device).net, 1e-6)


@pytest.mark.ranks(2)
@through(*LIGHTNING, *HUGGING_FACE)
def test_a_world_size_is_refused(run, device):
    config = {"elasticity": {"enabled": True, "global_batch_size": 9}}
    with pytest.raises(rtx.ElasticityIncompatibleWorldSize, match="It fits 1, 3 or 9 ranks"):
        run(tagging(), config, device)


@pytest.mark.ranks(2)
@through(loops.fabric, *HUGGING_FACE)
def test_the_residuals_are_in_the_checkpoint(run, device):
    config = ELASTIC | {"ring": {"compression": "int4", "error_feedback": True}}
    first = run(tagging(37, stop_after=3), config, device)
    resumed = run(tagging(37, resume=first.checkpoint), config, device)
    assert bits(resumed.net.parameters()) == bits(run(tagging(37), config, device).net.parameters())


def stop(run, counts_tokens, steps, folder):
    return run(elastic(counts_tokens, stop_after=steps, folder=folder), ELASTIC).checkpoint


def resume(run, counts_tokens, checkpoint):
    job = elastic(counts_tokens, resume=checkpoint)
    assert_close(run(job, ELASTIC).net, one_process(job, global_batch=12))


@pytest.mark.slow
@pytest.mark.parametrize("run", LIGHTNING)
@pytest.mark.parametrize(
    ("counts_tokens", "steps", "sizes"), [(True, 6, (2, 1)), (False, 4, (1, 2))]
)
def test_a_run_resumes_on_another_world_size(run, tmp_path, counts_tokens, steps, sizes):
    checkpoint, *_ = on_ranks(sizes[0], stop, run, counts_tokens, steps, tmp_path)
    on_ranks(sizes[1], resume, run, counts_tokens, checkpoint)


@pytest.mark.parametrize("run", HUGGING_FACE)
@pytest.mark.parametrize(("counts_tokens", "steps"), [(True, 6), (False, 4), (False, 7)])
def test_a_run_on_two_ranks_resumes_in_a_plain_process(run, tmp_path, counts_tokens, steps):
    checkpoint, _ = on_ranks(2, stop, run, counts_tokens, steps, tmp_path)
    resume(run, counts_tokens, checkpoint)


@pytest.mark.parametrize("is_method", [True, False])
def test_skip_first_batches_skips_only_once_after_a_resume(tmp_path, is_method):
    def skip(accelerator, loader):
        return (accelerator if is_method else accelerate).skip_first_batches(loader, 4)

    checkpoint, _ = on_ranks(2, stop, loops.accelerate, False, 2, tmp_path)
    resume(partial(loops.accelerate, resumed=skip), False, checkpoint)


@pytest.mark.ranks(2)
def test_accelerate_resumes_on_the_same_ranks_and_to_and_from_stock(tmp_path):
    resume(loops.accelerate, True, stop(loops.accelerate, True, 5, tmp_path))
    for saver, reader in [(EXACT, None), (None, EXACT)]:
        first = loops.accelerate(tagging(stop_after=4), saver)
        second = loops.accelerate(tagging(epochs=1, resume=first.checkpoint), reader)
        assert_close(second.net, one_process(tagging(), global_batch=8))
