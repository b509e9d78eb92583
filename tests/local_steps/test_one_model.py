"""Under local steps, a script sees one model wherever it validates, saves or ends."""

import contextlib
import copy
import time
import warnings
from dataclasses import replace
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import StochasticWeightAveraging
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from lightning_rtx._local_steps.edits import ValueWatch
from tests.compare import assert_same_on_all_ranks, bits, gathered
from tests.harness import (
    Job,
    accelerator_for,
    assert_close,
    exact,
    fabric_for,
    loops,
    make_trainer,
    shared_folder,
)
from tests.harness.frameworks import on_machines_of
from tests.local_steps.reference import FIELDS, local
from tests.local_steps.test_algorithm import DATA, sample_loss, untied

pytestmark = [pytest.mark.filterwarnings("ignore:A run of .* is too short"), pytest.mark.ranks(2)]
ONE_WORKER = "one worker's own weights"


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40), nn.Tanh(), nn.Linear(40, 40))


def batch(step):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return torch.randn(6, 40, generator=generator) + dist.get_rank()


def loss_of(model, inputs):
    inputs = inputs.to(next(model.parameters()).device)
    return (model(inputs) - inputs.flip(1)).square().mean()


def values(model):
    return [*model.parameters(), *model.buffers()]


def is_one_model(model):
    first, *others = gathered(bits(values(model)))
    return all(theirs == first for theirs in others)


@contextlib.contextmanager
def script(device, config=None, make=network):
    """Gives an accelerator, the unwrapped model, and a function that trains some steps."""
    with accelerator_for(config or local(), device) as accelerator:
        net, steps = make(), iter(range(1000))
        model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1))

        def train(count):
            model.train()
            for _ in range(count):
                accelerator.backward(loss_of(model, batch(next(steps))))
                optimizer.step()
                optimizer.zero_grad()

        yield accelerator, net, train


def evaluate(net):
    with torch.inference_mode():
        return net.eval()(torch.ones(2, 40, device=net[0].weight.device))


WAYS = {
    "the call": lambda accelerator, _: accelerator.synchronize_workers(),
    "the ring's call": lambda accelerator, _: accelerator.ring.synchronize_workers(),
    "a barrier": lambda accelerator, _: accelerator.wait_for_everyone(),
    "save_state": lambda accelerator, _: accelerator.save_state(shared_folder()),
    "save_model": lambda accelerator, net: accelerator.save_model(net, shared_folder()),
    "get_state_dict": lambda accelerator, net: accelerator.get_state_dict(net),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_loop_of_ones_own_gets_one_model_and_goes_on(device, way):
    with script(device) as (accelerator, net, train), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*local_steps")
        for _ in range(2):
            train(5)
            means = gathered(net[1].running_mean.cpu())
            assert not is_one_model(net)
            WAYS[way](accelerator, net)
            assert is_one_model(net)
            torch.testing.assert_close(net[1].running_mean.cpu(), sum(means) / 2)


@pytest.mark.ranks(4)
@pytest.mark.usefixtures("movable_ranks")
def test_the_ranks_of_a_machine_share_buffers_at_each_step(device):
    with on_machines_of(2), script(device) as (accelerator, net, train):
        train(4)
        a, b, c, d = gathered(bits(values(net)))
        assert a == b != c == d
        accelerator.synchronize_workers()
        assert is_one_model(net)


def test_an_evaluation_makes_no_exchange_by_itself_and_says_so(device):
    with script(device) as (_, net, train):
        train(4)
        before = bits(values(net))
        with pytest.warns(UserWarning, match=f"{ONE_WORKER}.* synchronize_workers"):
            evaluate(net)
        assert bits(values(net)) == before


def test_a_save_gives_the_same_bits_however_late_a_rank_comes(device, rank):
    def run(seconds):
        with script(device) as (accelerator, net, train):
            train(5)
            time.sleep(seconds * rank)
            accelerator.save_state(folder)
            assert is_one_model(net)
            return bits(values(net))

    folder = shared_folder()
    assert run(2) == run(0)


def test_a_lone_save_gets_one_model_if_the_others_wait_at_the_barrier(device):
    folder = shared_folder()
    with script(device) as (accelerator, net, train):
        train(5)
        if accelerator.is_main_process:
            accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        assert_close(load_file(folder / "model.safetensors"), net, 0)
        assert is_one_model(net)


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize("how", ["save_state", "get_state_dict", "save"])
def test_a_lone_save_holds_the_model_of_a_joint_one(device, how, delay):
    def run(is_alone):
        folder = shared_folder()
        with script(device, local(overlap_steps=delay)) as (accelerator, net, train):
            train(5)
            calls = accelerator.is_main_process or not is_alone
            if calls and how == "get_state_dict":
                weights = accelerator.get_state_dict(net)
                weights = weights if is_alone else copy.deepcopy(weights)
            elif calls and how == "save":
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", f".*{ONE_WORKER}")
                    accelerator.save(net.state_dict(), folder / "model.safetensors", True)
            elif calls:
                accelerator.save_state(folder)
            train(1)
            if how != "get_state_dict":
                weights = load_file(folder / "model.safetensors")
            return accelerator.is_main_process and [weights[n] for n, _ in net.named_parameters()]

    torch.testing.assert_close(run(is_alone=True), run(is_alone=False), atol=1e-6, rtol=0)


@pytest.mark.filterwarnings(f"ignore:.*{ONE_WORKER}")
def test_a_lone_save_leaves_out_a_worker_that_has_swapped_an_average_in(device):
    with script(device) as (accelerator, net, train):
        train(5)
        if accelerator.is_main_process:
            assert bits(accelerator.get_state_dict(net).values()) == bits(net.state_dict().values())
        else:
            net[3].weight.data.fill_(100)
        accelerator.gather(torch.zeros(1, device=accelerator.device))


@pytest.mark.parametrize("gap", [1, 2, 7])
def test_rows_that_are_set_again_and_again_are_never_amplified(device, gap):
    def make():
        net = network()
        net.unused = nn.Parameter(torch.zeros(30, 8))
        net.register_forward_hook(lambda net, _, outputs: outputs + 0 * net.unused.sum())
        return net

    with script(device, make=make) as (accelerator, net, train):
        for row in range(6):
            train(gap)
            net.unused.data[5 * row] = 0.5
        train(20)
        accelerator.synchronize_workers()
        assert net.unused.unique().tolist() == [0, 0.5]
        assert not accelerator._session._models.local_steps._plain


@pytest.mark.parametrize("act", ["save", "evaluate"])
def test_a_lone_rank_does_not_disturb_the_run(device, act):
    def run(is_disturbed):
        with script(device) as (accelerator, net, train):
            train(5)
            if is_disturbed and accelerator.is_main_process:
                with warnings.catch_warnings(record=True) as said:
                    warnings.simplefilter("always")
                    accelerator.save_state(folder) if act == "save" else evaluate(net)
                assert any(ONE_WORKER in str(each.message) for each in said) == (act != "save")
            train(4)
            accelerator.synchronize_workers()
            found = bits(values(net))
            if is_disturbed and act == "save":
                accelerator.load_state(folder)
                train(4)
            return found

    folder = shared_folder()
    assert run(True) == run(False)


@pytest.mark.filterwarnings(f"ignore:.*{ONE_WORKER}")
def test_an_average_that_one_rank_swaps_in_does_not_reach_the_others(device):
    with script(device) as (accelerator, net, train):
        train(5)
        if accelerator.is_main_process:
            kept = copy.deepcopy(net.state_dict())
            nn.init.constant_(net[0].weight, 100)
            evaluate(net)
            net.load_state_dict(kept)
        accelerator.wait_for_everyone()
        assert is_one_model(net)
        assert net[0].weight.abs().max() < 1


def raise_in_place(weight):
    with torch.no_grad():
        weight.add_(50)


def raise_through_data(weight):
    weight.data.add_(50)


def raise_by_rebinding(weight):
    weight.data = weight.data + 50


@pytest.mark.parametrize("edit", [raise_in_place, raise_through_data, raise_by_rebinding])
@pytest.mark.parametrize("is_one_model_first", [False, True])
def test_an_occasional_edit_is_not_repeated_by_the_momentum(device, edit, is_one_model_first):
    with script(device) as (accelerator, net, train):
        train(5)
        if is_one_model_first:
            accelerator.synchronize_workers()
        edit(net[0].weight)
        train(12)
        accelerator.synchronize_workers()
        assert net[0].weight.mean().item() == pytest.approx(50, abs=0.1)


@pytest.mark.parametrize("place", [(3,), (7, 5), (slice(None), 2)], ids=["row", "value", "column"])
@pytest.mark.parametrize("is_through_data", [False, True])
def test_an_edit_of_a_few_values_is_not_repeated_either(device, place, is_through_data):
    def make():
        net = network()
        net.unused = nn.Parameter(torch.zeros(512, 8))
        net.register_forward_hook(lambda net, _, outputs: outputs + 0 * net.unused.sum())
        return net

    with script(device, make=make) as (accelerator, net, train):
        train(5)
        with torch.no_grad():
            (net.unused.data if is_through_data else net.unused)[place] = 0.5
        expected = net.unused.detach().clone()
        train(12)
        accelerator.synchronize_workers()
        assert net.unused.equal(expected)


CANCELLING = {
    "a row's signs": lambda rows: rows[3].neg_(),
    "all signs": lambda rows: rows.neg_(),
    "the rows' order": lambda rows: rows.copy_(rows.roll(1, 0)),
    "one's last bit": lambda rows: rows[-1, -1].copy_(rows[-1, -1].nextafter(rows.new_tensor(9))),
}


@pytest.mark.parametrize("edit", CANCELLING)
def test_an_edit_whose_changes_cancel_in_a_sum_is_seen(device, edit):
    weight, watch = nn.Parameter(torch.randn(512, 512, device=device)), ValueWatch()
    watch.after_write([weight])
    watch.look()
    assert watch.edits_of(weight) == 0
    CANCELLING[edit](weight.data)
    watch.look()
    assert watch.edits_of(weight) == 1


@pytest.mark.parametrize("at", [4, 5, 6])
@pytest.mark.parametrize("delay", [0, 1])
@pytest.mark.parametrize("edit", [raise_in_place, raise_through_data])
def test_an_edit_just_before_a_turn_is_sent_is_not_repeated_either(edit, delay, at, device):
    with rtx.Ring(local_steps=FIELDS | {"overlap_steps": delay}, compression="none") as ring:
        ring.attach(model := DistributedDataParallel(net := network().to(device)))
        scaler = rtx.LossScaler(ring=ring, enable=False)
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        for step in range(18):
            scaler.scale(loss_of(model, batch(step))).backward()
            scaler.step(optimizer)
            if step == at:
                edit(net[0].weight)
            scaler.update()
            optimizer.zero_grad()
    assert net[0].weight.mean().item() == pytest.approx(50, abs=0.1)


def test_an_average_that_is_swapped_in_and_out_through_data_changes_nothing(device):
    def run(swaps):
        with script(device) as (accelerator, net, train):
            train(5)
            accelerator.wait_for_everyone()
            if swaps and accelerator.is_main_process:
                kept = net[0].weight.detach().clone()
                net[0].weight.data.fill_(1)
                evaluate(net)
                net[0].weight.data.copy_(kept)
            train(5)
            return bits(values(net))

    assert run(True) == run(False)


@pytest.mark.parametrize("is_through_data", [False, True])
def test_an_edit_after_each_step_costs_no_exchange(device, is_through_data):
    with script(device) as (_, net, train):
        weight = net[0].weight
        for _ in range(8):
            train(1)
            with torch.no_grad():
                (weight.data if is_through_data else weight).mul_(0.999)
        before = gathered(weight.detach().to("cpu", copy=True))
        train(1)
    assert not before[0].equal(before[1])


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("ignore:Some parameters were frozen")
@pytest.mark.usefixtures("movable_ranks")
def test_a_layer_that_is_thawed_takes_turns_and_one_that_is_frozen_comes_to_rest(device):
    def make():
        net = network()
        net[0].requires_grad_(False)
        return net

    with on_machines_of(2), script(device, make=make) as (accelerator, net, train):
        train(4)
        assert net[0].weight.cpu().equal(network()[0].weight)
        net[0].requires_grad_(True)
        train(4)
        net[0].requires_grad_(False)
        train(4)
        assert_same_on_all_ranks([rested := net[0].weight.clone()])
        train(6)
        accelerator.synchronize_workers()
    assert not rested.cpu().equal(network()[0].weight)
    assert rested.equal(net[0].weight)


def test_a_state_dict_between_exchanges_warns():
    with script("cpu") as (_, net, train):
        train(2)
        with pytest.warns(UserWarning, match=ONE_WORKER):
            net.state_dict()


def test_validating_at_each_step_warns():
    def run():
        for _ in range(6):
            train(1)
            accelerator.synchronize_workers()

    with script("cpu", local(every=8)) as (accelerator, _, train), pytest.warns(match="undoes the"):
        run()


def test_an_optimizer_that_was_not_prepared_is_refused():
    def run():
        for step in range(6):
            fabric.backward(loss_of(model, batch(step)))
            optimizer.step()

    with fabric_for(rtx.fabric.RTXStrategy(local())) as fabric:
        model = fabric.setup_module(network())
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        with pytest.raises(rtx.ConfigError, match="local_steps does not see"):
            run()


def test_a_ring_without_a_scaler_is_refused():
    with rtx.Ring(local_steps=FIELDS) as ring:
        ring.attach(model := DistributedDataParallel(network()))
        with pytest.raises((rtx.ConfigError, RuntimeError), match=r"LossScaler\(ring=ring\)"):
            loss_of(model, batch(0)).backward()


@pytest.mark.slow
def test_a_script_that_steps_on_some_workers_only_is_told_so():
    """It stays on the CPU, since a simulated transfer blocks the host until all ranks join it."""

    def run():
        for step in range(3):
            accelerator.backward(loss_of(model, batch(step)))
            accelerator.clip_grad_norm_(model.parameters(), 1)
            if (step, dist.get_rank()) != (1, 1):
                optimizer.step()
            optimizer.zero_grad()

    with accelerator_for(local()) as accelerator:
        model, optimizer = accelerator.prepare(
            net := network(), torch.optim.AdamW(net.parameters())
        )
        with pytest.raises(rtx.RingError, match="workers have taken 1 and 2 steps"):
            run()


def test_closing_a_ring_leaves_one_model_and_the_scaler_resumes_the_momentum(device):
    def run(steps, saved=None):
        model = DistributedDataParallel(net := network().to(device))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        with rtx.Ring(compression="none", local_steps=FIELDS) as ring:
            ring.attach(model)
            scaler = rtx.LossScaler(ring=ring, enable=False)
            if saved:
                net.load_state_dict(saved[0])
                scaler.load_state_dict(saved[1])
            for step in steps:
                scaler.scale(loss_of(model, batch(step))).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                if step == 4:
                    ring.synchronize_workers()
                    saved = gathered(copy.deepcopy([net.state_dict(), scaler.state_dict()]))[0]
        assert is_one_model(net)
        return net, saved

    whole, saved = run(range(11))
    assert_close(run(range(5, 11), saved)[0], whole, 1e-6)


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = network(), []

    def training_step(self, _, index):
        return loss_of(self.net, batch(index))

    def validation_step(self, _):
        pass

    def on_validation_start(self):
        self.seen.append(is_one_model(self))

    on_train_end = on_validation_start

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class Adversaries(Module):
    def __init__(self):
        super().__init__()
        self.critic, self.automatic_optimization = nn.Linear(40, 1), False

    def training_step(self, _, index):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(
                sign * self.critic(self.net(batch(index).to(self.device))).tanh().mean()
            )
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
        self.gaps = [not is_one_model(part) for part in (self.net, self.critic)]

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters(), 0.01) for part in (self.net, self.critic)]


@pytest.mark.parametrize("kind", [Module, Adversaries])
def test_the_trainer_validates_and_ends_with_one_model(device, kind):
    strategy = rtx.RTXStrategy(local(), find_unused_parameters=kind is Adversaries)
    trainer = make_trainer(
        device, strategy, max_epochs=1, val_check_interval=4, num_sanity_val_steps=0
    )
    trainer.fit(module := kind(), DataLoader(range(20)), DataLoader(range(2)))
    assert module.seen == [True] * len(module.seen) != []
    assert all(getattr(module, "gaps", ()))
    assert len(strategy._session._models.local_steps._outer.parameters) == len(
        [*module.parameters()]
    )


def test_the_workers_averages_of_weights_end_as_one(device):
    callbacks = [StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None)]
    trainer = make_trainer(device, rtx.RTXStrategy(local()), max_epochs=3, callbacks=callbacks)
    trainer.fit(module := Module(), DataLoader(range(8)))
    assert is_one_model(module)


def test_a_short_fit_warns_at_its_start():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loops.trainer(Job(), local())
    found = [each for each in caught if "A run of 4 steps is too short" in str(each.message)]
    assert len(found) == (dist.get_rank() == 0)


ELASTIC = {"elasticity": {"enabled": True, "global_batch_size": 8}}
RESUMED = Job(untied, sample_loss, dataset=DATA, optimizer=partial(torch.optim.SGD, lr=0.5))


@pytest.mark.parametrize(
    "loop", [loops.trainer, loops.fabric, loops.accelerate, loops.transformers]
)
def test_a_checkpoint_holds_the_outer_state_and_resumes_anywhere(device, loop):
    """With one turn in a step and no delay, a save changes nothing."""
    config = local(every=1, overlap_steps=0, sections=ELASTIC)
    stopped = loop(replace(RESUMED, stop_after=4), config, device)
    job = replace(RESUMED, resume=stopped.checkpoint)
    whole = loop(RESUMED, config, device).weights
    assert_close(loop(job, config, device).weights, whole)
    with pytest.raises(AssertionError):  # so the momentum has mattered
        assert_close(loop(job, exact(**ELASTIC), device).weights, whole, 1e-4)
    assert_same_on_all_ranks(loop(job, local(every=4, sections=ELASTIC), device).net.parameters())
    assert_same_on_all_ranks(loop(job, None, device).net.parameters())


@pytest.mark.ranks(4)
@pytest.mark.usefixtures("movable_ranks")
def test_a_run_resumes_on_another_number_of_workers(device):
    """With SGD, one step between exchanges is the same for any grouping of the ranks."""
    config = local(every=1, overlap_steps=0, sections=ELASTIC)
    with on_machines_of(2):
        stopped = loops.trainer(replace(RESUMED, stop_after=4), config, device)
    resumed = loops.trainer(replace(RESUMED, resume=stopped.checkpoint), config, device)
    assert_close(resumed.weights, loops.trainer(RESUMED, config, device).weights)
