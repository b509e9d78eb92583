"""Under sharding, a script's own code gives what it gives without, or raises."""

import copy
import gc
import io
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from lightning_rtx._comm import Communicator
from lightning_rtx._compat.autograd import local_shard
from lightning_rtx._health import Health
from lightning_rtx._params.comm_scheduler import CommScheduler
from lightning_rtx._params.shard import ShardGroup
from lightning_rtx._params.sharded_tensor import ShardedTensor
from tests.compare import gathered, noise
from tests.harness import (
    Job,
    accelerator_for,
    assert_close,
    core,
    loops,
    make_trainer,
    matrix,
    one_process,
    sharded,
)
from tests.harness.frameworks import as_loader
from tests.harness.models import plain_loss


def pickled(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def edit_through_a_kept_view(tensor):
    row = tensor[4]
    tensor.mul_(2)
    row.add_(1)
    return row


OPERATIONS = [
    lambda t: t.norm(),
    lambda t: t.norm(float("inf")),
    lambda t: t.norm(dim=0),
    lambda t: t.data.norm(1).item(),
    lambda t: t.abs().max(),
    lambda t: t.std(),
    lambda t: t.isfinite().all(),
    lambda t: t.tolist(),
    lambda t: t.cpu().numpy().copy(),
    lambda t: t.half().float().sum(),
    lambda t: torch.cat([t.flatten(), t.view(-1)]),
    lambda t: torch._foreach_norm([t, t]),
    lambda t: t.clamp_(-0.5, 0.5).sum(),
    lambda t: t.data[3].zero_(),
    lambda t: t[:, 1:3].mul_(3),
    lambda t: t.__setitem__(t > 0, 7),
    lambda t: t.lerp_(noise(1, 5, 4).to(t.device), 0.3).sum(),
    lambda t: t.mul_(noise(1, 4).to(t.device)).sum(),
    lambda t: t.sub_(t.mean(0)).sum(),
    lambda t: t.renorm_(2, 1, 0.1).sum(),
    lambda t: torch.add(noise(1, 5, 4).to(t.device), 1, out=t).sum(),
    lambda t: nn.init.eye_(t).sum(),
    lambda t: noise(1, 5, 4).copy_(t),
    lambda t: setattr(t, "data", t.data * 2),
    copy.deepcopy,
    pickled,
    edit_through_a_kept_view,
]


@pytest.mark.ranks(3)
def test_an_operation_on_a_sharded_tensor_is_that_of_the_whole(device):
    group = ShardGroup(Communicator.of(device=torch.empty(0, device=device).device), 3, Health())
    for operation in OPERATIONS:
        tensor = ShardedTensor.of(group.cut(whole := noise(0, 5, 4).to(device)))
        torch.testing.assert_close(operation(tensor), operation(whole), allow_subclasses=True)
        torch.testing.assert_close(tensor.full_tensor(), whole)
        assert len(local_shard(tensor)) < 3


class Ordinary(loops.Module):
    """Holds on to its parameters from before setup, and reads and edits them where it likes."""

    def __init__(self, job):
        super().__init__(job)
        self.kept, self.norms = list(self.parameters()), []
        self.average = [p.detach().clone() for p in self.kept]
        self.net.blocks[0].up.weight.register_hook(lambda gradient: gradient.tril())
        self.net.positions.label = "mine"

    def training_step(self, batch):
        assert all(a is b for a, b in zip(self.kept, self.parameters(), strict=True))
        assert self.net.positions.label == "mine"
        return super().training_step(batch) + 0.01 * self.kept[5].square().sum()

    def on_before_optimizer_step(self, optimizer):
        self.net.blocks[2].up.weight.grad.data[:40].zero_()
        self.norms.append(sum(p.grad.norm().item() ** 2 for p in self.kept))
        nn.utils.clip_grad_norm_(self.kept, 0.05)

    def on_train_batch_end(self, *_):
        self.net.embedding.weight.data[30].zero_()
        self.net.positions.data = self.net.positions.data * 0.9
        for mean, parameter in zip(self.average, self.kept, strict=True):
            mean.lerp_(parameter.detach().cpu(), 0.5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_hooks_clipping_edits_and_an_average_by_hand_act_as_without_sharding(
    device, rank, stage, overlap
):
    results = []
    for config in (sharded(0), sharded(stage, enable_overlap=overlap)):
        module = Ordinary(Job())
        trainer = make_trainer(device, strategy=rtx.RTXStrategy(config))
        trainer.fit(module, as_loader(Job().batches(rank)))
        results.append(module.state_dict() | dict(enumerate(module.average)))
        results[-1]["norms"] = torch.tensor(module.norms)
    assert_close(*results, 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_a_loss_of_full_tensor_has_its_gradient_averaged(device, stage):
    def loss(net, tokens, step, rank):
        weight = next(m for m in net.modules() if isinstance(m, nn.Linear)).weight
        assert not hasattr(torch.Tensor, "full_tensor")
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        return plain_loss(net, tokens, step, rank) + (rank + 1) * whole.sin().mean()

    assert_close(
        core(Job(loss=loss), sharded(stage), device).weights, one_process(Job(loss=loss)), 1e-4
    )


@pytest.mark.ranks(2)
def test_the_first_rank_alone_reads_whole_weights_and_is_told_of_gradients(device, rank):
    for stage in (2, 3):
        with accelerator_for(sharded(stage), device) as accelerator:
            net = accelerator.unwrap_model(model := accelerator.prepare(Job().build(0)))
            tokens = Job().micro_batch(0, rank).to(accelerator.device)
            accelerator.backward(plain_loss(model, tokens, 0, rank))
            if rank == 0:
                assert_close(pickled(net.state_dict()), Job().build(0), 0)
                with pytest.raises(rtx.RTXError, match="on all ranks"):
                    pickled(net.positions.grad)
            accelerator.wait_for_everyone()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_step_hooks_fire_once_in_a_step_and_see_the_models_parameters(device, stage):
    def optimizer(parameters):
        made = torch.optim.AdamW(parameters, 1e-2, eps=1e-4)
        made.register_step_post_hook(lambda o, *_: seen.append(o.param_groups[0]["params"][:]))
        return made

    seen = []
    found = core(Job(optimizer=optimizer), sharded(stage, param_bucket_size_numel=2), device)
    assert [list(map(id, each)) for each in seen] == [list(map(id, found.net.parameters()))] * 4


class Interpolating(torch.optim.Optimizer):
    """Like a schedule-free optimizer, it moves the weights when it is told to evaluate."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "whitens": False})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                self.state[p]["before"] = p.clone()
                p -= group["lr"] * (p.grad / p.grad.norm() if group["whitens"] else p.grad)

    @torch.no_grad()
    def eval(self):
        for p, state in self.state.items():
            p.lerp_(state["before"], 0.5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_optimizer_may_move_the_weights_outside_its_step(device, stage):
    job = Job(optimizer=Interpolating, watch=lambda _, optimizer: optimizer.eval())
    assert_close(core(job, sharded(stage), device).weights, core(job, sharded(0), device).weights)


@pytest.mark.ranks(2)
def test_every_group_of_an_optimizer_is_checked():
    def optimizer(parameters):
        matrices = {"params": [p for p in parameters if p.dim() == 2], "whitens": True}
        return Interpolating([{"params": [p for p in parameters if p.dim() != 2]}, matrices])

    with pytest.raises(rtx.ConfigError, match="depends on the rest of the tensor"):
        core(Job(optimizer=optimizer), sharded(3))
    job = Job(optimizer=optimizer)
    assert_close(core(job, sharded(2)).weights, core(job, sharded(0)).weights, 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("shares_buffers", [False, True])
def test_what_ddp_leaves_to_each_rank_stays_its_own(device, rank, stage, shares_buffers):
    def train(config):
        module = loops.Module(Job(make, loss, ddp={"broadcast_buffers": shares_buffers}))
        module._ddp_params_and_buffers_to_ignore = ["net.0.bias"]
        strategy = rtx.RTXStrategy(config, **module.job.ddp)
        make_trainer(device, strategy=strategy).fit(module, as_loader(module.job.batches(rank)))
        return module.net

    def make():
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.BatchNorm1d(6))

    def loss(net, _, step, rank):
        return net(noise(10 * step + rank, 5, 4).to(device)).sin().mean()

    found = train(sharded(stage))
    assert_close(dict(found.named_parameters()), dict(train(sharded(0)).named_parameters()), 1e-4)
    assert not torch.equal(*gathered(found[0].bias))
    assert shares_buffers or not torch.equal(*gathered(found[2].running_mean))


@pytest.mark.ranks(2)
def test_ranks_may_validate_on_unequal_numbers_of_batches_in_stage_3(device, rank):
    class Validating(loops.Module):
        def validation_step(self, batch):
            self.training_step(batch)

    module, batches = Validating(Job()), Job().batches(rank)
    trainer = make_trainer(device, strategy=rtx.RTXStrategy(sharded(3)), val_check_interval=2)
    trainer.fit(module, as_loader(batches), as_loader(batches[: 1 + 2 * rank]))
    assert_close(module.net, one_process(Job()), 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_repeated_fits_leave_no_thread_and_no_descriptor(device, rank, stage):
    module, counts = loops.Module(Job(steps=range(1))), []
    for _ in range(4):
        trainer = make_trainer(device, strategy=rtx.RTXStrategy(sharded(stage)))
        trainer.fit(module, as_loader(module.job.batches(rank)))
        gathered(gc.collect())
        time.sleep(0.5)  # in which the heartbeat of the fit before sees that its state has gone
        counts.append((threading.active_count(), psutil.Process().num_fds()))
    assert counts[-1][0] <= counts[1][0] + 1  # one may be ending
    assert counts[-1][1] <= counts[1][1] + 1, counts


@pytest.mark.ranks(2)
@matrix("stage", [2, 3], each_front_end=[1])
def test_a_steady_step_has_one_vote(device, run, stage):
    def vote(*args, **kwargs):
        votes[-1] += 1
        return stock(*args, **kwargs)

    votes, stock = [0], CommScheduler._round
    job = Job(steps=range(5), watch=lambda *_: votes.append(0))
    with mock.patch.object(CommScheduler, "_round", vote):
        run(job, sharded(stage, param_bucket_size_numel=2, grad_bucket_size_numel=2), device)
    assert votes[1:5] == [1] * 4
