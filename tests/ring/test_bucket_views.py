"""With `gradient_as_bucket_view`, the user's code sees what it sees under stock DDP without it."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import lightning_rtx as rtx
from lightning_rtx._comm import RingEngine, attach_ring
from lightning_rtx._compat.autograd import at_end_of_backward
from lightning_rtx._config import RingConfig
from tests.compare import bits, noise

STEPS = 5
DDP_KINDS = [{}, {"static_graph": True}, {"find_unused_parameters": True}]


class Net(nn.Module):
    """With `late`, one layer is unused until the fourth step."""

    def __init__(self, late=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.late = late

    def forward(self, x, step=0):
        for index, layer in enumerate(self.layers):
            x = x if self.late and index == 1 and step < 3 else layer(x).tanh()
        return {"loss": x.square().mean()}


def grads(model):
    return [p.grad for p in model.parameters() if p.grad is not None]


def rebind(model, seen):
    for grad in grads(model):
        grad.data = grad.data.clamp(-0.01, 0.01)


def assign(model, seen):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clamp(-0.01, 0.01)


def swap(model, seen):
    first, _, last = (layer.weight for layer in model.module.layers)
    first.grad, last.grad = last.grad, first.grad


def transpose(model, seen):
    grad = model.module.layers[0].weight.grad
    if grad is not None:
        grad.data = grad.data.t()


def detach(model, seen):
    for grad in grads(model):
        grad.detach_()


def keep(take):
    return lambda model, seen: seen.extend(map(take, grads(model)))


def keep_once(model, seen):
    seen += [] if seen else grads(model)


def keep_late(model, seen):
    seen.append(torch.zeros(()))
    if len(seen) == 3:
        seen.append(grads(model)[0].view(-1))


def own_buffer(model, seen):
    seen.append(flat := model.module.layers[0].weight.new_zeros(256))
    model.module.layers[0].weight.grad = flat.view(16, 16)


HABITS = [rebind, assign, swap, transpose, detach, keep_once, keep_late, own_buffer]
HABITS += map(keep, [lambda g: g, torch.detach, lambda g: g.data, lambda g: g.view(-1)])


def train(rank, device, ring, habit, zeroing, when, ddp):
    module = Net(late="find_unused_parameters" in ddp).to(device)
    model = DistributedDataParallel(
        module, gradient_as_bucket_view=ring is not None, bucket_cap_mb=0.002, **ddp
    )
    if ring:
        ring.attach(model)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.5), []
    for step in range(STEPS):
        inputs = noise(2 * step + rank, 4, 16).to(device)
        if when == "accumulating":
            optimizer.zero_grad(set_to_none=zeroing == "none")
            with model.no_sync():
                model(-inputs, step)["loss"].backward()
        loss = model(inputs, step)["loss"]
        if when != "after backward":
            habit(model, seen)
        if when != "accumulating":
            optimizer.zero_grad(set_to_none=zeroing == "none")  # where Lightning has it
        loss.backward()
        if when == "after backward":
            habit(model, seen)
        optimizer.step()
    return [*model.parameters(), *grads(model), *map(torch.as_tensor, seen)]


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*strides")
@pytest.mark.parametrize("ddp", DDP_KINDS, ids=["plain", "static", "unused"])
@pytest.mark.parametrize("zeroing", ["none", "in place"])
def test_gradients_behave_as_without_bucket_views(rank, device, ddp, zeroing):
    moments = ["after backward", "after forward"] + ["accumulating"] * ("static_graph" not in ddp)
    habits = HABITS + [keep(torch.Tensor.numpy)] * (device == "cpu")
    with rtx.Ring(compression="none") as ring:
        for when in moments:
            for index, habit in enumerate(habits):
                found, expected = (
                    train(rank, device, each, habit, zeroing, when, ddp) for each in (ring, None)
                )
                torch.testing.assert_close(found, expected, msg=f"habit {index}, {when}")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ddp", DDP_KINDS, ids=["plain", "static", "unused"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_two_passes_in_a_step_with_a_caller_that_announces_each_backward(rank, ddp, set_to_none):
    def sharpness_aware(engine):
        model = DistributedDataParallel(Net(), gradient_as_bucket_view=bool(engine), **ddp)
        optimizer, at_end = torch.optim.SGD(model.parameters(), 0.5), []

        def enter(_):
            engine.before_backward()
            at_end_of_backward(
                lambda: at_end_of_backward(lambda: at_end.extend(map(id, grads(model))))
            )

        def backward(inputs):
            optimizer.zero_grad(set_to_none)
            loss = model(inputs)["loss"]
            if engine:
                at_end.clear()
                loss.register_hook(enter)
            loss.backward()
            assert not engine or at_end == list(map(id, grads(model)))
            return grads(model)

        if engine:
            attach_ring(engine, model)
        for step in range(STEPS):
            inputs = noise(2 * step + rank, 4, 16)
            first = backward(inputs)[: 6 * (step > 1)]  # the first steps keep nothing
            for kept, second in zip(first, backward(inputs * 2), strict=False):
                second.add_(kept)
            optimizer.step()
        return list(model.parameters())

    engine = RingEngine(None, RingConfig(compression="none"))
    torch.testing.assert_close(sharpness_aware(engine), sharpness_aware(None))
    engine.close()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("ddp", DDP_KINDS, ids=["plain", "static", "unused"])
@pytest.mark.parametrize("overlap", [True, False])
def test_an_ordinary_loop_keeps_its_gradients_in_the_bucket(rank, device, ddp, overlap):
    module = Net(late="find_unused_parameters" in ddp).to(device)
    model = DistributedDataParallel(module, gradient_as_bucket_view=True, **ddp)
    optimizer, places = torch.optim.AdamW(model.parameters()), set()
    with rtx.Ring(overlap=overlap) as ring:
        ring.attach(model)
        for step in range(8):
            inputs = noise(rank, 4, 16).to(device)
            if step % 3 == 0 and "static_graph" not in ddp:
                with model.no_sync():
                    model(inputs, step)["loss"].backward()
            model(inputs, step)["loss"].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if step > 0:  # by when a static graph's buckets have been rebuilt too
                places |= {grad.untyped_storage().data_ptr() for grad in grads(model)}
            optimizer.zero_grad(set_to_none=step % 2 == 0)
    assert len(places) == 1


@pytest.mark.ranks(2)
def test_one_rank_alone_may_keep_gradients_of_a_compiled_model(rank):
    model, kept = DistributedDataParallel(Net(), gradient_as_bucket_view=True), []
    compiled = torch.compile(model, backend="eager")
    with rtx.Ring() as ring:
        ring.attach(model)
        for step in range(STEPS):
            model.zero_grad()
            compiled(noise(2 * step + rank, 4, 16))["loss"].backward()
            kept += [(grad, grad.clone()) for grad in grads(model)] * rank
    assert all(grad.equal(values) for grad, values in kept)
    assert len({grad.untyped_storage().nbytes() for grad, _ in kept[-6:]}) == 2 * rank  # copies


@pytest.mark.ranks(2)
def test_a_model_on_the_ring_can_be_copied_and_pickled_without_this_package(rank):
    module = nn.Linear(16, 16)
    model = DistributedDataParallel(module, gradient_as_bucket_view=True)
    with rtx.Ring() as ring:
        ring.attach(model)
        model(noise(rank, 4, 16)).sum().backward()
        pickled = pickle.dumps(model)
        torch.save(model, file := io.BytesIO())
        file.seek(0)
        loaded = torch.load(file, weights_only=False)
        for other in (copy.deepcopy(model), pickle.loads(pickled), loaded, AveragedModel(model)):
            assert bits([other(noise(0, 4, 16))]) == bits([module(noise(0, 4, 16))])
        with pytest.raises(rtx.ConfigError, match="hook already"):
            ring.attach(model)
    assert b"lightning_rtx" not in pickled + file.getvalue()
