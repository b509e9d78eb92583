"""Code that reads, edits, zeroes or sums gradients by hand gives stock DDP's weights."""

import warnings
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks
from tests.drop_in import scripts
from tests.drop_in.scripts import FRONT_ENDS, GLOBAL_BATCH, loader_of, loss_of, network, samples
from tests.harness import accelerator_for, assert_close, exact, fresh_accelerate, make_trainer
from tests.harness.frameworks import training_arguments

pytestmark = pytest.mark.ranks(2)
front_ends = pytest.mark.parametrize("run", FRONT_ENDS, indirect=True)
ELASTIC = exact(elasticity={"enabled": True, "global_batch_size": GLOBAL_BATCH})
FP16 = exact(amp={"enable": True, "init_loss_scaling": 256})


@pytest.fixture
def run(request, device):
    return partial(request.param, device=device)


def clip_with_torch(net):
    nn.utils.clip_grad_norm_(net.parameters(), 0.5)


def rebind_data(net):
    for parameter in net.parameters():
        parameter.grad.data = parameter.grad.data.clamp(-0.2, 0.2)


def rebind_grad(net):
    for parameter in net.parameters():
        parameter.grad = parameter.grad.sign() * 0.1 + parameter.grad


def decay_through_data(net):
    for parameter in net.parameters():
        parameter.grad.data.add_(parameter.data, alpha=0.3)


def drop_one(net):
    net[0].weight.grad = None


EDITS = [clip_with_torch, rebind_data, rebind_grad, decay_through_data, drop_one]
ZEROINGS = [
    lambda run: run.optimizer.zero_grad(),
    lambda run: run.optimizer.zero_grad(set_to_none=False),
    lambda run: run.net.zero_grad(),
    lambda run: run.net.zero_grad(set_to_none=False),
    lambda run: [parameter.grad.data.zero_() for parameter in run.net.parameters()],
]


def counted(run, index):
    """A count that is the same on all ranks, so that stock DDP needs none."""
    return {"num_items": 100 * (1 + index % 3)} if run.scaler else {}


def uncounted(run, index):
    return {}


def assert_like_stock(run, script, configs, tolerance=1e-5, **how):
    expected = run(script, None, **how).net
    assert not torch.allclose(expected[2].weight.cpu(), network()[2].weight, atol=10 * tolerance)
    for config in configs:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="lightning_rtx")
            found = run(script, config, **how).net
        assert_close(found, expected, tolerance)
        assert_same_on_all_ranks(list(found.parameters()))


@front_ends
@pytest.mark.parametrize("count", [counted, uncounted])
def test_gradients_can_be_edited_by_hand_after_the_last_backward(run, count):
    def script(run, batch, index):
        run.backward(loss_of(run.model, batch), **count(run, index))
        EDITS[index % len(EDITS)](run.net)
        run.step(run.optimizer)
        run.optimizer.zero_grad(set_to_none=index % 2 == 0)

    assert_like_stock(run, script, [exact(), ELASTIC])


@front_ends
def test_a_gradient_that_was_rebound_does_not_freeze(run):
    def script(run, batch, index):
        run.backward(loss_of(run.model, batch))
        rebind_data(run.net)
        run.step(run.optimizer)
        run.optimizer.zero_grad()

    assert_like_stock(run, script, [exact()])


@front_ends
def test_several_backwards_on_one_batch_add_up(run):
    def script(run, batch, index):
        run.backward(loss_of(run.model, batch))
        run.backward(run.model(batch[0] * 2).float().square().mean())
        run.step(run.optimizer)
        run.optimizer.zero_grad()

    assert_like_stock(run, script, [exact(), ELASTIC])
    assert_like_stock(run, script, [FP16], 5e-3)


@front_ends
@pytest.mark.parametrize("count", [counted, uncounted])
def test_sharpness_aware_minimisation_with_any_way_of_zeroing(run, count):
    def script(run, batch, index):
        parameters = list(run.net.parameters())
        run.backward(loss_of(run.model, batch), **count(run, index))
        moves = [0.05 * parameter.grad for parameter in parameters]
        torch._foreach_add_([parameter.data for parameter in parameters], moves)
        ZEROINGS[index % len(ZEROINGS)](run)
        run.backward(loss_of(run.model, batch), **count(run, index + 1))
        torch._foreach_sub_([parameter.data for parameter in parameters], moves)
        run.step(run.optimizer)
        ZEROINGS[(index + 2) % len(ZEROINGS)](run)

    assert_like_stock(run, script, [exact(), ELASTIC])


class Extragradient(torch.optim.SGD):
    """Moves through `data` along the gradients that it finds, and steps on the closure's."""

    evaluates_first = False

    @torch.no_grad()
    def step(self, closure):
        parameters, closure = self.param_groups[0]["params"], torch.enable_grad()(closure)
        if self.evaluates_first:
            closure()
        moves = [0.05 * parameter.grad for parameter in parameters]
        torch._foreach_sub_([parameter.data for parameter in parameters], moves)
        self.zero_grad()
        closure()
        torch._foreach_add_([parameter.data for parameter in parameters], moves)
        super().step()


@pytest.mark.parametrize("run", [scripts.fabric, scripts.accelerate])
@pytest.mark.parametrize("evaluates_first", [False, True])
def test_an_optimizer_may_evaluate_its_closure_at_other_weights(run, evaluates_first):
    def optimize(net):
        optimizer = Extragradient(net.parameters(), 0.05)
        optimizer.evaluates_first = evaluates_first
        return [optimizer]

    def script(run, batch, index):
        def closure():
            run.backward(loss_of(run.model, batch))

        if not evaluates_first:
            closure()
        run.optimizer.step(closure)
        run.optimizer.zero_grad()

    assert_like_stock(run, script, [exact(), ELASTIC], optimize=optimize)


def test_an_optimizer_that_edits_through_data_gets_a_fresh_evaluation_from_the_trainer():
    class Module(Automatic):
        def configure_optimizers(self):
            return Extragradient(self.parameters(), 0.05)

    def fit(strategy):
        make_trainer(strategy=strategy).fit(module := Module(counts=False), loader_of(None))
        return module.net

    # Only a closure that Lightning has run gives this optimizer its first gradients.
    found = fit(rtx.RTXStrategy(exact()))
    with mock.patch.object(Extragradient, "evaluates_first", True):
        assert_close(found, fit("ddp"))
        assert_close(fit(rtx.RTXStrategy(exact())), found)


@front_ends
def test_a_step_in_which_only_some_passes_have_num_items_warns(run):
    def script(run, batch, index):
        run.backward(loss_of(run.model, batch), num_items=50)
        run.backward(loss_of(run.model, batch))
        run.step(run.optimizer)
        run.optimizer.zero_grad()

    with pytest.warns(UserWarning, match="have num_items, and others do not"):
        run(script, exact())


@front_ends
def test_a_backward_that_is_thrown_away_leaves_no_weight_behind(run):
    def script(run, batch, index):
        run.backward(loss_of(run.model, batch) * 3, **counted(run, index + 1))
        ZEROINGS[index % len(ZEROINGS)](run)
        run.backward(loss_of(run.model, batch), **counted(run, index))
        run.step(run.optimizer)
        run.optimizer.zero_grad()

    assert_like_stock(run, script, [exact()])
    assert_like_stock(run, script, [FP16], 5e-3)


@front_ends
def test_gradients_that_are_never_zeroed_go_on_adding_up(run):
    def script(run, batch, index):
        run.backward(loss_of(run.model, batch) / 10)
        run.step(run.optimizer)

    assert_like_stock(run, script, [exact(), ELASTIC])


def two_halves(net):
    return [torch.optim.SGD(part.parameters(), 0.05) for part in (net[:2], net[2:])]


@front_ends
@pytest.mark.parametrize("count", [counted, uncounted])
def test_two_optimizers_take_turns_as_in_a_gan(run, count):
    def script(run, batch, index):
        for turn, optimizer in enumerate(run.optimizers):
            optimizer.zero_grad(set_to_none=index % 2 == 0)
            run.backward(loss_of(run.model, batch) * (1 + turn), **count(run, index + turn))
            run.step(optimizer)

    assert_like_stock(run, script, [exact(), ELASTIC], optimize=two_halves)
    assert_like_stock(run, script, [FP16], 5e-3, optimize=two_halves)


@front_ends
@pytest.mark.parametrize("first_layer", [0, 2], ids=["all", "head"])
def test_a_second_optimizer_for_a_second_phase_goes_on_learning_in_fp16(run, first_layer):
    def optimize(net):
        return [torch.optim.SGD(part.parameters(), 0.05) for part in (net, net[first_layer:])]

    def script(run, batch, index):
        run.net.zero_grad()
        run.backward(loss_of(run.model, batch))
        run.step(run.optimizers[index >= 2])

    config = exact(amp=FP16["amp"] | {"incr_every_n_steps": 2})
    assert_like_stock(run, script, [config], 5e-3, optimize=optimize)
    assert run(script, config, optimize=optimize).scaler.get_scale() >= 256 * 4


class Parts(nn.Module):
    """Its forward gives a loss for each part that is asked for, with a gradient of ones."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(2) for _ in range(2))

    def forward(self, *indices):
        losses = [self.parts[index].sum() for index in indices]
        return losses if len(losses) > 1 else losses[0]


def one_for_each(net):
    return [torch.optim.SGD([part], 0.05) for part in net.parts]


@pytest.mark.parametrize("run", [scripts.fabric, scripts.accelerate])
def test_a_loss_of_none_for_one_optimizer_does_not_change_the_next_ones_gradient(run, rank):
    def script(run, batch, index):
        first, second = run.optimizers
        run.backward(None if rank else run.model(0))
        run.step(first)
        first.zero_grad()
        run.backward(run.model(1))
        run.step(second)
        assert run.net.parts[1].grad.tolist() == [1, 1]
        second.zero_grad()

    run(script, exact(), Parts, one_for_each, find_unused_parameters=True)


@pytest.mark.parametrize("run", [scripts.fabric, scripts.accelerate, scripts.plain_ddp])
def test_one_forward_may_be_followed_by_a_backward_for_each_part(run, rank):
    def script(run, batch, index):
        for loss in run.model(0, 1):
            run.backward(loss * (1 + rank), num_items=5 + 10 * rank)
        for part in run.net.parts if index else ():  # a plain loop names its optimizer only later
            assert part.grad.tolist() == pytest.approx([(5 * 1 + 15 * 2) / 40] * 2)
        run.step(run.optimizer)
        run.optimizer.zero_grad()

    run(script, exact(), Parts, bucket_cap_mb=1e-6)


@pytest.mark.parametrize("run", [scripts.fabric, scripts.accelerate, scripts.plain_ddp])
def test_an_unused_parameter_gives_ddps_own_error_before_any_weight_moves(run):
    def script(run, batch, index):
        run.backward(run.model(0))
        with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
            run.step(run.optimizer)
        assert not run.net.parts[0].any()
        raise StopIteration

    with pytest.raises(StopIteration):
        run(script, exact(), Parts)


class Automatic(L.LightningModule):
    """Under automatic optimisation. With `counts`, each step has its own `num_items`."""

    def __init__(self, counts):
        super().__init__()
        self.net, self.counts = network(), counts

    def training_step(self, batch):
        count = {"num_items": 100 * (1 + self.global_step)} if self.counts else {}
        return {"loss": loss_of(self.net, batch)} | count

    def configure_optimizers(self):
        return scripts.sgd(self.net)

    def edit(self):
        EDITS[self.global_step % len(EDITS)](self.net)


class AfterBackward(Automatic):
    def on_after_backward(self):
        if not self.trainer.fit_loop._should_accumulate():
            self.edit()


class BeforeStep(Automatic):
    def on_before_optimizer_step(self, optimizer):
        self.edit()


class OwnClipping(Automatic):
    def configure_gradient_clipping(self, optimizer, *_, **__):
        self.edit()


class OwnStep(Automatic):
    def optimizer_step(self, epoch, index, optimizer, closure):
        closure()
        self.edit()
        optimizer.step()


class OwnBackward(Automatic):
    def backward(self, loss):
        loss.backward()
        if not self.trainer.fit_loop._should_accumulate():
            self.edit()


class ZeroesInPlace(BeforeStep):
    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=False)


@pytest.mark.parametrize(
    "module", [AfterBackward, BeforeStep, OwnClipping, OwnStep, OwnBackward, ZeroesInPlace]
)
def test_each_hook_of_the_trainer_sees_the_true_gradient(module):
    def fit(config, counts=False):
        strategy = "ddp" if config is None else rtx.RTXStrategy(config)
        fitter = make_trainer(strategy=strategy, accumulate_grad_batches=2, max_epochs=2)
        fitter.fit(made := module(counts), loader_of(None))
        return made.net

    expected = fit(None)
    assert_close(fit(exact()), expected)
    assert_close(fit(exact(), counts=True), expected)


def test_a_callback_of_transformers_sees_the_true_gradient(tmp_path):
    import transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, inputs, labels):
            return {"loss": loss_of(self.net, (inputs, labels))}

    class Editor(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            EDITS[state.global_step % len(EDITS)](model.net)

    def train(kind, accumulation):
        data = [{"inputs": inputs, "labels": labels} for inputs, labels in samples()]
        with fresh_accelerate():
            arguments = training_arguments(
                tmp_path,
                per_device_train_batch_size=2,
                gradient_accumulation_steps=accumulation,
                num_train_epochs=1,
                max_grad_norm=0,
                optim="sgd",
                learning_rate=0.05,
            )
            kind(model := Model(), arguments, train_dataset=data, callbacks=[Editor()]).train()
        return model.net

    expected = train(transformers.Trainer, 2)
    assert_close(train(partial(rtx.transformers.RTXTrainer, rtx=exact()), 2), expected)
    assert_close(train(partial(rtx.transformers.RTXTrainer, rtx=ELASTIC), 1), expected)


def test_a_scaler_that_knows_no_model_warns_of_an_edit_before_the_weights_are_summed():
    model = nn.parallel.DistributedDataParallel(network())
    (optimizer,), scaler = scripts.sgd(model), rtx.LossScaler(enable=False)
    scaler.scale(loss_of(model, samples()[:4]), num_items=7).backward()
    clip_with_torch(model)
    with pytest.warns(UserWarning, match="not the true ones yet"):
        scaler.step(optimizer)


def test_with_num_items_accelerate_warns_where_stock_would_have_clipped_a_partial_sum():
    with accelerator_for(exact(), gradient_accumulation_steps=2) as accelerator:
        model, _ = accelerator.prepare(net := network(), *scripts.sgd(net))
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, samples()[:4]), num_items=4)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                accelerator.clip_grad_norm_(model.parameters(), 1000)
            with pytest.warns(UserWarning, match="sync_gradients"):
                accelerator.clip_grad_norm_(model.parameters(), 0.001)


class Codebook(nn.Module):
    """Its forward updates a buffer in place, one through `data`, and one by assignment."""

    def __init__(self):
        super().__init__()
        self.register_buffer("usage", torch.zeros(8))
        self.register_buffer("mean", torch.zeros(8))
        self.codes = nn.Parameter(torch.zeros(8), requires_grad=False)

    def forward(self, inputs):
        self.usage.add_(inputs.abs().sum(0))
        self.codes.data.lerp_(inputs[0], 0.1)
        self.mean = 0.9 * self.mean + 0.1 * inputs.mean(0)
        return inputs


@front_ends
def test_a_skipped_step_restores_every_buffer_that_its_forward_updated(run, rank):
    def script(run, batch, index):
        before = {name: value.clone() for name, value in run.net.state_dict().items()}
        run.backward(loss_of(run.model, (batch[0] / (index != 3 or rank), batch[1])))
        run.step(run.optimizer)
        run.optimizer.zero_grad()
        now = run.net.state_dict()
        assert [torch.equal(now[name], before[name]) for name in now] == [index == 3] * len(now)

    made = run(
        script, exact(), lambda: nn.Sequential(Codebook(), network()), broadcast_buffers=False
    )
    assert made.scaler.skipped_steps == 1
