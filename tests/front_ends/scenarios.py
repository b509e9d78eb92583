"""What every front end must do. Each scenario takes a loop from `loops`, and runs on 2 ranks."""

import pytest

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks, bits
from tests.front_ends.loops import Job, one_process
from tests.trainer.kit import EXACT, assert_close

ELASTIC = {**EXACT, "elasticity": {"enabled": True, "global_batch_size": 12}}


def two_cards_follow_one(loop, device):
    for config, tolerance in [(EXACT, 1e-5), ({"ring": {}}, 3e-3)]:
        job = Job(config, device=device)
        assert_close(model := loop(job), one_process(job, 8), tolerance)
        assert_same_on_all_ranks(model.parameters())


def an_overflow_on_one_rank_skips_the_step_with_fused_adamw_and_clipping(loop, device):
    for amp, tolerance in [({"enable": False}, 1e-5), ({"enable": True}, 1e-4)]:
        job = Job({**EXACT, "amp": amp}, clip=0.05, fused_adam=True, overflow_at=2, device=device)
        assert_close(model := loop(job), one_process(job, 8, skipped=[2]), tolerance)
        assert_same_on_all_ranks(model.parameters())


def tokens_are_weighed(loop, device):
    job = Job(EXACT, batch=2, accumulation=2, counts_tokens=True, device=device)
    assert_close(loop(job), one_process(job, 8))


def nothing_is_divided_twice(loop, device):
    ours, stock = (loop(Job(c, batch=2, accumulation=4, device=device)) for c in (EXACT, None))
    assert_close(ours, stock, 1e-6)


def a_world_size_is_refused(loop, device):
    config = {"elasticity": {"enabled": True, "global_batch_size": 9}}
    with pytest.raises(rtx.ElasticityIncompatibleWorldSize, match="It fits 1, 3 or 9 ranks"):
        loop(Job(config, device=device))


COMMON = [
    two_cards_follow_one,
    an_overflow_on_one_rank_skips_the_step_with_fused_adamw_and_clipping,
    tokens_are_weighed,
    nothing_is_divided_twice,
]


def elastic_job(folder, counts_tokens, stop_after=None, device="cpu"):
    """Four steps an epoch, of which the last has one sample."""
    settings = {"length": 37, "epochs": 3, "counts_tokens": counts_tokens, "device": device}
    return Job(ELASTIC, folder=folder, stop_after=stop_after, **settings)


def residuals_are_in_the_checkpoint(loop, folder, device="cpu"):
    config = ELASTIC | {"ring": {"compression": "int4", "error_feedback": True}}
    settings = {"length": 37, "epochs": 2, "device": device}
    loop(Job(config, folder=folder, stop_after=3, **settings))
    resumed, unbroken = loop(Job(config, folder=folder, **settings)), loop(Job(config, **settings))
    assert bits(resumed.parameters()) == bits(unbroken.parameters())


def stop(loop, folder, counts_tokens, steps, device="cpu"):
    loop(elastic_job(folder, counts_tokens, steps, device))


def resume(loop, folder, counts_tokens, device="cpu"):
    job = elastic_job(folder, counts_tokens, device=device)
    assert_close(loop(job), one_process(job, 12))
