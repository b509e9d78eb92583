"""What lies on a card and in host memory, and what is copied between them."""

import gc
import os
import resource
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_rtx as rtx
from lightning_rtx import ConfigError
from lightning_rtx._comm import Communicator
from lightning_rtx._params.frozen.residency import spread
from lightning_rtx._params.frozen.tensor import storage_of
from tests.compare import gathered
from tests.frozen.models import (
    Base,
    base_bytes,
    frozen,
    is_offloaded,
    job,
    loss_of,
    running,
    tokens,
)
from tests.harness import exact, fabric_for, loops, make_trainer, sharded

simulated = pytest.mark.simulated
BLOCKS = 24
Deep = partial(Base, BLOCKS, 256)
BLOCK_BYTES = 2 * 256 * 512 * 4


def uploads_in(call):
    from simcard import probes

    with probes.logging_uploads() as found:
        call()
    return [each for each in found if each.nbytes >= 4096]


def peak_of(call):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def loaded_blocks(net):
    return sum(storage_of(block.narrow.weight).is_loaded for block in net.blocks)


@simulated
@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("stage", [0, 3])
def test_a_card_holds_a_few_blocks_from_setup_to_the_step(precision, stage, nccl_device):
    def train():
        with running(frozen(sharded(stage)), nccl_device, Deep, mixed_precision=precision) as run:
            for _ in range(2):
                run.step(run.batch(2))

    assert peak_of(train) < 6 * BLOCK_BYTES


@simulated
@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("order", [None, [*range(0, BLOCKS, 2), *range(1, BLOCKS, 2)]])
def test_a_block_is_uploaded_twice_behind_the_one_before(reentrant, order, nccl_device):
    with running(frozen(), nccl_device, partial(Deep, reentrant=reentrant, order=order)) as run:
        run.step()
        uploads = uploads_in(run.step)
        counts = Counter(each.address for each in uploads)
        assert len(counts) == 2 * BLOCKS + 1
        assert max(counts.values()) == 2
        assert all(each.is_registered for each in uploads)
        # Nothing computes before the embedding, and little between it and the first block.
        assert sum(each.overlapping_ops < 10 for each in uploads) <= 3


@simulated
@pytest.mark.ranks(2)
@pytest.mark.parametrize("resident_gib", [0, "auto"])
def test_it_adds_no_wait_on_the_host(resident_gib, nccl_device):
    from simcard import probes

    waits = []
    for config in (exact(), frozen(resident_gib=resident_gib)):
        with running(config, nccl_device, mixed_precision="bf16") as run:
            batch = run.batch()
            for _ in range(3):
                before = probes.host_waits()
                run.step(batch)
            waits.append(probes.host_waits() - before)
    assert waits[1] == waits[0]


@simulated
@pytest.mark.ranks(2)
def test_each_rank_keeps_as_many_blocks_as_it_is_told(rank, nccl_device):
    kept = [6, 18]
    sizes = [(count + 0.5) * BLOCK_BYTES / 2**30 for count in kept]
    with running(frozen(resident_gib=sizes), nccl_device, Deep) as run:
        for _ in range(2):
            run.step()
        large = {each.address for each in uploads_in(run.step) if each.nbytes == BLOCK_BYTES // 2}
        assert len(large) == 2 * (BLOCKS - kept[rank])


@simulated
@pytest.mark.ranks(2)
def test_auto_fills_unequal_cards_and_makes_room_for_a_larger_batch(rank, nccl_device):
    gc.collect()
    room = torch.cuda.memory_allocated() + (16, 60)[rank] * BLOCK_BYTES
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with running(frozen(resident_gib="auto"), nccl_device, Deep) as run:
            for _ in range(3):
                run.step(run.batch(1))
            small, large = gathered(loaded_blocks(run.net))
            assert (7 <= small < 16, large) == (True, BLOCKS)
            for _ in range(3):
                run.step(run.batch(32))  # whose activations take nine blocks
            assert gathered(loaded_blocks(run.net))[0] < small
            assert len(uploads_in(run.step)) == (mock.ANY, 0)[rank]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@simulated
@pytest.mark.ranks(2)
def test_auto_does_not_count_what_the_card_held_before_setup(nccl_device):
    def make():
        torch.empty(55 * BLOCK_BYTES, dtype=torch.uint8, device="cuda")
        return Deep()

    gc.collect()
    room = torch.cuda.memory_allocated() + 60 * BLOCK_BYTES
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with running(frozen(resident_gib="auto"), nccl_device, make) as run:
            for _ in range(3):
                run.step(run.batch(1))
            assert loaded_blocks(run.net) == BLOCKS
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@given(st.lists(st.integers(1, 50), max_size=30), st.integers(0, 1000))
def test_the_resident_blocks_fit_and_no_other_would(sizes, budget):
    chosen = spread(sizes, budget)
    left = budget - sum(sizes[index] for index in chosen)
    assert left >= 0
    assert all(size > left for index, size in enumerate(sizes) if index not in chosen)


def test_the_resident_blocks_lie_at_even_distances():
    assert spread([5] * 12, 20) == [2, 5, 8, 11]


def segments():
    """The size of each piece of our shared memory that this process maps, by its inode."""
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        if link.exists() and "memfd:lightning-rtx" in os.readlink(link):
            found[link.stat().st_ino] = link.stat().st_size
    return found


def machines_bytes():
    return sum({k: v for each in gathered(segments()) for k, v in each.items()}.values())


@pytest.mark.ranks(2, 4)
def test_a_machine_holds_the_base_once_and_nothing_of_it_is_sent(device):
    spy = mock.patch.object(Communicator, "share", autospec=True, side_effect=Communicator.share)
    with spy as share, running(frozen(), device, Deep) as run:
        run.step()
        assert not share.called
        assert machines_bytes() == pytest.approx(base_bytes(run.net), rel=0.01)
        hosts = [storage_of(block.narrow.weight).host for block in run.net.blocks]
        assert all(host.segment for host in hosts)
    del run, hosts
    gc.collect()
    assert not segments()


@pytest.mark.ranks(2)
def test_weights_are_shared_again_after_a_load(device):
    with running(frozen(), device) as run:
        run.step()
        weight = run.net.blocks[1].narrow.weight
        run.net.load_state_dict({name: value / 2 for name, value in run.weights().items()})
        for _ in range(3):
            run.step()
        assert storage_of(weight).host.segment
        assert machines_bytes() == pytest.approx(base_bytes(run.net), rel=0.05)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", ["memory", "a limit"])
def test_too_little_shared_memory_is_an_error_on_all_ranks_with_the_amounts(fault):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    memory = SimpleNamespace(available=2**20)
    scarce = mock.patch.object(psutil, "virtual_memory", return_value=memory)
    if fault == "memory":
        scarce.start()
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    words = r"needs at least 0.023\d GiB of shared host memory on .*, which has [\d.]+ GiB free"
    try:
        with pytest.raises(ConfigError, match=words), running(frozen(), "cpu", Deep):
            pass
    finally:
        scarce.stop()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@simulated
@pytest.mark.ranks(1)
def test_memory_that_cannot_be_locked_is_used_as_it_is(nccl_device):
    with (
        mock.patch.object(torch.cuda.cudart(), "cudaHostRegister", return_value=2),
        pytest.warns(UserWarning, match="could not page-lock"),
        running(frozen(), nccl_device) as run,
    ):
        assert not any(each.is_registered for each in uploads_in(run.step))


@simulated
@pytest.mark.ranks(2)
def test_stage_3_keeps_half_of_a_4_bit_base_on_each_card_and_none_on_the_host(nccl_device):
    from tests.frozen.test_quantised import LAYERS

    gc.collect()
    before = torch.cuda.memory_allocated()
    with running(sharded(3), nccl_device, partial(Base, 12, 512, linear=LAYERS["nf4"])) as run:
        packed = 12 * 2 * 512 * 1024 * 0.5625
        assert torch.cuda.memory_allocated() - before == pytest.approx(packed / 2, rel=0.35)
        assert peak_of(lambda: run.step(run.batch(1))) < 2 * 512 * 1024 * 4 + packed
        assert storage_of(run.net.blocks[3].narrow.weight).host is None


class BuiltLate(loops.Module):
    def configure_model(self):
        self.net = Deep()


@simulated
@pytest.mark.ranks(2)
@pytest.mark.parametrize("front_end", ["trainer", "fabric"])
def test_a_model_that_lightning_builds_on_the_card_never_lies_there_whole(front_end, nccl_device):
    def fit():
        module = BuiltLate(job(steps=range(2)))
        make_trainer(nccl_device, rtx.RTXStrategy(frozen())).fit(
            module, loops.own_loader(module.job)
        )
        assert not any(map(is_offloaded, module.parameters()))

    def set_up():
        with fabric_for(rtx.fabric.RTXStrategy(frozen()), nccl_device) as fabric:
            with fabric.init_module():
                net = Deep()
            fabric.backward(loss_of(fabric.setup(net), tokens(0).to(fabric.device)))
            assert type(net.blocks[0].widen.up.weight) is torch.nn.Parameter

    assert peak_of(fit if front_end == "trainer" else set_up) < 8 * BLOCK_BYTES
