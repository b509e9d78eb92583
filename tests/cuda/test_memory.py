"""Cards that are really full, and pinned host memory."""

import contextlib
import re
from unittest import mock

import psutil
import pytest
import torch
from simcard import probes
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._comm import hook
from tests.elastic.cards import Card, elastic, on_card
from tests.elastic.test_shares import every_front_end
from tests.harness import Job, assert_close, core, loops

FEEDBACK = {"compression": "int8", "error_feedback": True, "timeout": 20}


@contextlib.contextmanager
def full_in_the_hook(is_full):
    """While `is_full(bucket)`, the card has no room beyond what it holds as the hook begins."""
    stock, errors = hook.BucketReducer._allocate, []

    def prepare(reducer, index, *arguments):
        if is_full(index, len(errors)):
            torch.cuda.set_per_process_memory_fraction(0.0)
        try:
            return stock(reducer, index, *arguments)
        except torch.OutOfMemoryError:
            errors.append(index)
            raise
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    with mock.patch.object(hook.BucketReducer, "_allocate", prepare):
        yield errors


@pytest.mark.simulated  # a real allocator would find room in the blocks that it has
@pytest.mark.ranks(2)
@every_front_end
@pytest.mark.parametrize(("bucket", "times"), [(0, 1), (1, 2)])
def test_a_bucket_that_finds_no_room_for_its_buffers_waits_for_it(
    run, bucket, times, rank, nccl_device
):
    config = elastic(8, recover_oom=True, rest={"ring": FEEDBACK | {"bucket_mb": 0.005}})
    expected = run(on_card(Card(), ddp={}), config, nccl_device).weights
    with full_in_the_hook(
        lambda index, failed: (rank, index) == (1, bucket) and failed < times
    ) as errors:
        found = run(on_card(Card(), ddp={}), config, nccl_device).weights
    assert errors == [bucket] * times * rank
    assert_close(found, expected, 0)


@pytest.mark.simulated
@pytest.mark.ranks(2)
def test_buffers_that_never_fit_are_named_and_the_step_is_not_retried(nccl_device):
    config, card = elastic(8, recover_oom=True, rest={"ring": FEEDBACK}), Card()
    with (
        full_in_the_hook(lambda *_: True),
        pytest.raises(torch.OutOfMemoryError, match=r"ring's buffers.*ring.buffer_size") as caught,
    ):
        loops.trainer(on_card(card), config, nccl_device)
    assert isinstance(caught.value, rtx.RingError)
    assert card.calls == 1


class Awkward(nn.Sequential):
    """Each weight is just over a power of two in size."""

    def __init__(self):
        super().__init__(*(nn.Linear(257, 257, bias=False) for _ in range(16)))


@pytest.mark.simulated
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("setting", "config"),
    [
        ("offload", {"offload": {"enable": True}, "amp": {"enable": True, "level": "o2"}}),
        ("local_steps", {"local_steps": {"enable": True, "every": 8}}),
    ],
)
def test_the_check_of_host_memory_covers_all_that_is_pinned(setting, config, nccl_device):
    job = Job(
        Awkward,
        lambda net, batch, *_: net(batch).float().square().mean(),
        lambda parameters: torch.optim.SGD(parameters),
        steps=range(9),
        micro_batch=lambda *_: torch.ones(2, 257),
    )
    with probes.pinning() as peak:
        core(job, config, nccl_device)
    assert peak() > 1.9 * 4 * 16 * 257**2
    with (
        mock.patch.object(psutil, "virtual_memory", return_value=mock.Mock(available=0)),
        pytest.raises(rtx.ConfigError, match=f"{setting}.enable needs") as caught,
    ):
        core(job, config, nccl_device)
    stated = float(re.search(r"needs (\S+) GiB", str(caught.value))[1]) * 2**30
    # Offload's masters are on the host by then, and pinned ones take their place.
    freed = 4 * 16 * 257**2 if setting == "offload" else 0
    assert stated / 2 == pytest.approx(peak() - freed, rel=0.1), (stated, peak())
