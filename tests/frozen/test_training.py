"""An offloaded base gives the bits of a resident one."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from lightning_rtx import ConfigError, RTXStrategy
from tests.compare import assert_same_on_all_ranks
from tests.elastic.cards import elastic
from tests.front_ends.test_scenarios import through
from tests.frozen.models import (
    WIDTH,
    Adapted,
    Base,
    assert_same_bits,
    beside_resident,
    frozen,
    is_offloaded,
    job,
    loss_of,
    running,
    samples,
)
from tests.harness import exact, loops, make_trainer, sharded

BF16 = {"enable": True, "dtype": "bf16"}
OPTIONS = {
    "int8": {"ring": {"timeout": 30}},
    "autocast": exact(amp=BF16),
    "fp16": exact(amp={"enable": True, "dtype": "fp16"}),
    "o2": exact(amp=BF16 | {"level": "o2"}),
    "recompute": exact(recompute={"enable": True}),
    "offload": exact(offload={"enable": True}),
    "qat": exact(qat={"enable": True}),
    "local steps": exact(local_steps={"enable": True, "every": 2}),
    **{f"stage {stage}": sharded(stage) for stage in (1, 2, 3)},
}
every_loop = through(
    loops.trainer, loops.older_trainer, loops.fabric, loops.accelerate, loops.transformers
)


def untied():
    net = Base()
    net.head.weight = nn.Parameter(net.head.weight.clone(), requires_grad=False)
    return net


def train(run):
    return [run.step() for _ in range(3)]


@pytest.mark.ranks(1, 2)
@every_loop
def test_each_front_end_trains_saves_and_resumes_as_with_a_resident_base(run, world_size, device):
    """The ranks build different bases, of which the first one's must win."""
    seen = []
    fields = {"accumulation": 2, "clip": 0.5, "dataset": samples(16 * world_size), "batch_size": 2}
    if run is loops.transformers:  # which saves ties only of its own models
        fields["make"] = untied
    watch = lambda net, _: seen.append(is_offloaded(net.blocks[0].narrow.weight))  # noqa: E731
    expected = run(job(**fields), exact(), device)
    found = run(job(watch=watch, **fields), frozen(), device)
    assert seen == [True] * 4
    assert_same_bits(found.weights, expected.weights)
    assert all(type(value) is torch.Tensor for value in found.weights.values())
    later = partial(job, epochs=2, **fields)
    expected = run(later(resume=expected.checkpoint), exact(), device)
    assert_same_bits(
        run(later(resume=found.checkpoint), frozen(), device).weights, expected.weights
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("option", OPTIONS)
def test_it_goes_with_each_other_option(option, device):
    beside_resident(train, device, OPTIONS[option])


@pytest.mark.ranks(2)
@through(loops.trainer, loops.accelerate)
def test_it_goes_with_shares(run, device):
    dataset = samples(24)
    config = elastic(8, shares=[3, 1])
    expected = run(job(dataset=dataset), config, device)
    assert_same_bits(run(job(dataset=dataset), frozen(config), device).weights, expected.weights)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_it_goes_with_gradient_checkpointing(reentrant, device):
    beside_resident(train, device, make=partial(Base, reentrant=reentrant), mixed_precision="bf16")


@pytest.mark.ranks(2)
def test_blocks_may_run_in_any_order_and_more_than_once(device):
    def script(run):
        losses = []
        for order in ([3, 0, 2, 1], [0, 1, 1, 2, 3, 0], [2, 3, 1, 0]):
            run.net.order = order
            losses.append(run.step())
        return losses

    beside_resident(script, device)


@pytest.mark.ranks(2)
def test_disabled_adapters_give_a_reference_between_a_forward_and_its_backward(device):
    def preference(model, batch):
        adapters = [each for each in model.modules() if isinstance(each, Adapted)]
        policy = loss_of(model, batch) - loss_of(model, batch.flip(1))
        for each in adapters:
            each.is_enabled = False
        with torch.no_grad():
            reference = loss_of(model, batch)
        for each in adapters:
            each.is_enabled = True
        return (policy - reference).sigmoid()

    beside_resident(lambda run: [run.step(loss_of=preference) for _ in range(3)], device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_one_rank_evaluates_between_steps(context, rank, device):
    def script(run):
        found = [run.step()]
        if rank == 0:
            with context(), torch.autocast(device, torch.bfloat16):
                found.append(run.net(run.batch()))
                found.append(run.net.blocks[2].narrow(torch.ones(2 * WIDTH, device=device)))
        return [*found, run.step()]

    beside_resident(script, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["prepared", "for evaluation", "copied"])
def test_a_second_frozen_model_is_offloaded_too(how, device):
    def script(run):
        if how == "copied":
            teacher = copy.deepcopy(run.net).requires_grad_(False)
        else:
            teacher = Base(2).requires_grad_(False)
            # On a CPU, Accelerate would put even a frozen model into DDP.
            evaluates = how != "prepared" or device == "cpu"
            teacher = run.accelerator.prepare_model(teacher, evaluation_mode=evaluates)
        assert is_offloaded(teacher.head.weight) == is_offloaded(run.net.head.weight)
        assert teacher.head.weight is teacher.embedding.weight

        def distil(model, batch):
            return (model(batch) - teacher(batch.flip(1))).square().mean()

        return [run.step(loss_of=distil) for _ in range(3)]

    beside_resident(script, device)


class KeptOnContext(torch.autograd.Function):
    """As bitsandbytes does, it keeps its weight where no hook of autograd's sees it."""

    @staticmethod
    def forward(context, hidden, weight):
        context.kept = {"weight": weight.view(-1, hidden.shape[-1])}
        return hidden @ weight.T

    @staticmethod
    def backward(context, gradient):
        return gradient @ context.kept["weight"], None


class OwnKernel(nn.Linear):
    def forward(self, hidden):
        return KeptOnContext.apply(hidden, self.weight)


class Fp8(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)
        self.weight = nn.Parameter((self.weight * 8).to(torch.float8_e4m3fn), requires_grad=False)

    def forward(self, hidden):
        return hidden @ self.weight.to(hidden.dtype).div_(8).T


class Transposed(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.weight = nn.Parameter(self.weight.detach().T.contiguous().T)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("linear", [OwnKernel, Transposed])
def test_a_layer_may_hold_and_use_its_weight_in_its_own_way(linear, device):
    beside_resident(train, device, make=partial(Base, linear=linear))


@pytest.mark.ranks(1)
def test_a_base_may_be_in_fp8(nccl_device):
    """On a CPU, the resident run would have DDP, and gloo cannot broadcast fp8."""
    beside_resident(train, nccl_device, make=partial(Base, linear=Fp8))


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_a_compiled_model_works(device):
    def script(run):
        run.model = torch.compile(run.model, backend="aot_eager")
        return train(run)

    beside_resident(script, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.filterwarnings("ignore:Some parameters were frozen")
def test_a_weight_that_is_unfrozen_later_is_averaged_and_stays_on_the_card(stage, device):
    with running(frozen(sharded(stage)), device) as run:
        run.step()
        weight = run.net.blocks[1].narrow.weight.requires_grad_()
        before = weight.detach().clone()
        run.optimizer.add_param_group({"params": [weight]})
        run.step()
        assert type(weight) is nn.Parameter
        run.step()
        assert not torch.equal(weight, before)
        assert_same_on_all_ranks([weight])


@pytest.mark.ranks(2)
def test_stage_2_refuses_a_weight_that_is_unfrozen_later(device):
    with running(frozen(sharded(2)), device) as run:
        run.net.blocks[1].narrow.weight.requires_grad_()
        with pytest.raises(ConfigError, match="was frozen at setup is trained now"):
            run.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("config", "words"),
    [
        (frozen(resident_gib=[1, 2, 3]), "has 3 numbers, and the run 2 rank"),
        (frozen(exact(tuning={"enable": True})), "tuning cannot be used with offload.frozen"),
        ({"offload": {"resident_gib": 2}}, "needs offload.frozen"),
        (frozen(resident_gib=-1), "a number of GiB from 0 up"),
    ],
)
def test_a_config_that_cannot_act_is_refused_at_setup(config, words):
    with pytest.raises(ConfigError, match=words), running(config, "cpu"):
        pass


@pytest.mark.ranks(1)
def test_a_run_without_frozen_weights_says_so():
    with (
        running(frozen(), "cpu", lambda: Base().requires_grad_()) as run,
        pytest.warns(UserWarning, match="nothing to act on"),
    ):
        run.step()


@pytest.mark.ranks(2)
def test_a_trainer_validates_fits_and_fits_again(device):
    class Validated(loops.Module):
        def validation_step(self, batch):
            self.log("loss", loss_of(self.net, batch[0]), batch_size=2, sync_dist=True)

    results = []
    for config in (exact(), frozen(resident_gib="auto")):
        module, losses = Validated(job()), []
        for _ in range(2):
            trainer, loader = (
                make_trainer(device, RTXStrategy(config)),
                loops.own_loader(module.job),
            )
            trainer.validate(module, loader, verbose=False)
            trainer.fit(module, loader, loader)
            losses.append(trainer.validate(module, loader, verbose=False))
        assert not any(map(is_offloaded, module.parameters()))
        results.append((losses, module.state_dict()))
    assert results[1][0] == results[0][0]
    assert_same_bits(results[1][1], results[0][1])
