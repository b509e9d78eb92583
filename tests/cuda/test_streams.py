"""What only cards have: the stream on which DDP works, and transfers that are still under way."""

import contextlib
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from simcard import probes
from torch.nn.parallel import DistributedDataParallel

import lightning_rtx as rtx
from lightning_rtx._comm import hook, self_check
from tests.harness import EXACT, Job, assert_close, loops, make_trainer, one_process, sharded
from tests.harness.models import plain_loss, random_tokens

LOOPS = [loops.trainer, loops.fabric, loops.accelerate, loops.plain_ddp]


def with_an_empty_batch(kind):
    """The batches are on the card already, as from a pinned loader, so the host never waits."""
    batches = {
        (step, rank): random_tokens(step, rank).cuda() for step in range(4) for rank in (0, 1)
    }

    def loss(net, _, step, rank):
        is_empty = (step, rank) == (2, 1)
        if is_empty and kind is None:
            return None
        return plain_loss(net, batches[step, rank], step, rank), 0 if is_empty else 15

    return Job(loss=loss, micro_batch=lambda *_: 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("run", LOOPS[:3])
@pytest.mark.parametrize("kind", [None, "num_items=0"])
def test_an_empty_batch_follows_the_last_optimizer_step(run, kind, nccl_device):
    job = with_an_empty_batch(kind)
    assert_close(run(job, EXACT, nccl_device).weights, one_process(job, nccl_device), 1e-4)


@pytest.mark.ranks(2)
def test_it_does_so_under_a_stock_strategy_that_makes_ddp_on_another_stream(nccl_device):
    job, strategy = with_an_empty_batch("num_items=0"), L.pytorch.strategies.DDPStrategy()
    trainer = make_trainer(nccl_device, strategy, plugins=[rtx.RTXPrecision("32-true")])
    trainer.fit(module := loops.Module(job), loops.own_loader(job))
    assert_close(module.net, one_process(job, nccl_device), 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("run", [*LOOPS, loops.older_trainer])
def test_the_hook_runs_on_the_stream_that_trains(run, nccl_device):
    streams, stock = [], hook.BucketReducer.reduce

    def reduce(*arguments):
        streams.append(torch.cuda.current_stream())
        return stock(*arguments)

    with mock.patch.object(hook.BucketReducer, "reduce", reduce):
        run(Job(steps=range(2)), {}, nccl_device)
    assert {stream.stream_id for stream in streams} == {torch.cuda.current_stream().stream_id}


@contextlib.contextmanager
def noting_unfinished(owner, name):
    """Give, for each call of a function, the NCCL transfers that were under way as it began."""
    started, found, stock = [], [], getattr(owner, name)

    def note(_backend, calls):
        started.append((calls[0].name, torch.cuda.current_stream().record_event()))

    def call(*args, **kwargs):
        found.append([name for name, event in started if not event.query()])
        return stock(*args, **kwargs)

    with probes.observing_nccl(note), mock.patch.object(owner, name, call):
        yield found


@pytest.mark.simulated
@pytest.mark.ranks(2)
@pytest.mark.parametrize("run", LOOPS)
@pytest.mark.parametrize("name", ["start_on", "new_group"])
def test_ddps_broadcast_is_over_when_a_check_or_a_group_begins(run, name, nccl_device):
    """The check's clock would time it, and a split of a busy communicator may deadlock."""
    with noting_unfinished(dist if name == "new_group" else self_check, name) as found:
        run(Job(steps=range(1)), {}, nccl_device)
    assert found
    assert not any(found), found


@pytest.mark.simulated
@pytest.mark.ranks(2)
def test_so_it_is_for_a_ring_that_was_made_before_the_model(nccl_device):
    with noting_unfinished(self_check, "start_on") as found, rtx.Ring() as ring:
        ring.attach(DistributedDataParallel(Job().make().cuda()))
    assert found
    assert not any(found), found


@pytest.mark.simulated
@pytest.mark.ranks(2)
def test_a_first_call_without_a_cards_tensor_uses_this_ranks_card(rank, nccl_device):
    with rtx.Ring() as ring:
        ring.all_reduce([])
    assert probes.cards_in_use() == [rank]


@pytest.mark.simulated
@pytest.mark.ranks(2)
@pytest.mark.parametrize("config", [sharded(3), {"local_steps": {"enable": True}}], ids=str)
def test_after_an_error_all_groups_are_aborted_in_one_call(config, nccl_device):
    def fail(net, tokens, step, rank):
        if step == 2:
            raise KeyError("the script's own")
        return plain_loss(net, tokens, step, rank)

    backends, groups = set(), len(dist.distributed_c10d._world.pg_map)
    with probes.observing_nccl(lambda each, _: backends.add(each)), pytest.raises(KeyError):
        loops.trainer(Job(loss=fail), config, nccl_device)
    backends.discard(dist.group.WORLD._get_backend(torch.device(nccl_device)))
    assert len(backends) > 1
    assert all(backends <= set(each.aborted_with) for each in backends)
    assert len(dist.distributed_c10d._world.pg_map) == groups
