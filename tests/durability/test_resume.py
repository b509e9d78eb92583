"""A resumed run misses nothing: no hook that was due, and no sample."""

import contextlib
import os
import signal
import warnings
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DataLoaderConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import lightning_rtx as rtx
from tests.compare import bits, gathered
from tests.elastic.kit import DATA, VALIDATION, Crash, CrashAt
from tests.elastic.test_resume import Stateful
from tests.harness.frameworks import (
    accelerator_for,
    fabric_for,
    fresh_accelerate,
    make_trainer,
    training_arguments,
)
from tests.pools import on_ranks
from tests.versions import WEIGHTS_ONLY

ELASTIC = {"elasticity": {"enabled": True, "global_batch_size": 12}}


class Reporting(Stateful):
    has_plateau = True

    def __init__(self):
        super().__init__()
        self.started, self.ended = [], []

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.started.append(self.current_epoch)

    def on_train_epoch_end(self):
        self.ended.append(self.current_epoch)


class SignalAt(L.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step - 1:
            self.step = 0  # a second signal would end the process
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("config", "step", "settings"),
    [
        (ELASTIC, 4, {}),
        (ELASTIC, 12, {}),
        (ELASTIC, 6, {"val_check_interval": 2}),
        (ELASTIC, 8, {"val_check_interval": 2}),
    ],
)
def test_the_trainer_runs_what_was_due_once(device, tmp_path, config, step, settings):
    def run(*callbacks):
        module, saver = Reporting(), ModelCheckpoint(tmp_path, monitor="loss")
        trainer = make_trainer(
            device,
            strategy=rtx.RTXStrategy(config),
            callbacks=[saver, *callbacks],
            enable_checkpointing=True,
            use_distributed_sampler=True,
            max_epochs=3,
            **settings,
        )
        try:
            trainer.fit(module, DataLoader(DATA, 5, shuffle=False), VALIDATION, ckpt_path="last")
        except SystemExit:
            assert callbacks
        return module, trainer.lr_scheduler_configs[2].scheduler.state_dict()

    (unbroken, plateau), (first, _), (second, resumed) = run(), run(SignalAt(step)), run()
    assert step not in first.validated
    assert first.validated + second.validated == unbroken.validated
    assert first.started + second.started == [0, 1, 2]
    assert first.ended + second.ended == unbroken.ended == [0, 1, 2]
    assert (resumed, bits(second.parameters())) == (plateau, bits(unbroken.parameters()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("saved_by", ["a callback", "ModelCheckpoint"])
def test_a_resume_from_an_epochs_end_runs_each_hook_once(tmp_path, saved_by):
    def run(module, *callbacks, path=None, epochs=3):
        settings = {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
        strategy = rtx.RTXStrategy(ELASTIC)
        trainer = make_trainer(
            "cpu", strategy, max_epochs=epochs, default_root_dir=tmp_path, **settings
        )
        with contextlib.suppress(Crash):
            trainer.fit(module, DataLoader(DATA, 6), VALIDATION, ckpt_path=path, **WEIGHTS_ONLY)
        return trainer.lr_scheduler_configs[2].scheduler.state_dict()

    first, second, path = Reporting(), Reporting(), tmp_path / "run.ckpt"
    if saved_by == "a callback":  # which comes before the module's hook
        run(first, CrashAt("on_train_epoch_end", 1, path))
    else:
        run(first, ModelCheckpoint(tmp_path, "run"), epochs=2)
    assert run(second, path=path) == run(Reporting())
    assert first.started + second.started == first.ended + second.ended == [0, 1, 2]


@pytest.mark.ranks(1)
def test_an_epochs_end_that_needs_its_batches_warns_and_the_means_are_kept(tmp_path):
    class Keeping(Reporting):
        def training_step(self, batch):
            self.ended.append(loss := super().training_step(batch))
            self.log("mean", loss, on_step=False, on_epoch=True, batch_size=1)
            return loss

        def on_train_epoch_end(self):
            torch.stack(self.ended)

    def run(*callbacks, path=None):
        saver = ModelCheckpoint(tmp_path, monitor="mean", enable_version_counter=False)
        settings = {"callbacks": [saver, *callbacks], "enable_checkpointing": True}
        trainer = make_trainer(strategy=rtx.RTXStrategy(ELASTIC), **settings)
        trainer.fit(Keeping(), DataLoader(DATA, 12), VALIDATION, ckpt_path=path, **WEIGHTS_ONLY)
        return float(saver.best_model_score)

    with pytest.raises(Crash):
        run(CrashAt("on_train_batch_end", 4, tmp_path / "run.ckpt"))
    with pytest.warns(UserWarning, match="on_train_epoch_end was due"):
        assert run(path=tmp_path / "run.ckpt") == run()


class Noting(nn.Module):
    """Notes the samples that it trains on. A sample is its number."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(1)), []

    def forward(self, numbers):
        self.seen.append(numbers.tolist())
        return {"loss": (self.weight * numbers).mean()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("strategy", "step"), [("steps", 2), ("epoch", 4), ("steps", 4)])
def test_transformers_runs_what_was_due_once(tmp_path, strategy, step):
    import transformers

    class Watcher(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step + 1 == stop:
                os.kill(os.getpid(), signal.SIGTERM)

        def on_epoch_end(self, args, state, control, **_):
            events.append(("end", state.global_step))

        def on_epoch_begin(self, args, state, control, **_):
            if state.global_step % 4 == 0:  # stock calls it again in the middle of an epoch
                events.append(("begin", state.global_step))

    class Mine(rtx.transformers.RTXTrainer):
        def evaluate(self, *_, **__):
            self.control.should_evaluate = False
            events.append(("evaluation", self.state.global_step))
            return {"eval_loss": 1.0}

    def run(resumes):
        data = [{"numbers": number} for number in range(48)]
        settings = {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}
        with fresh_accelerate():
            arguments = training_arguments(
                tmp_path, num_train_epochs=2, eval_strategy=strategy, eval_steps=2, **settings
            )
            fitter = Mine(Noting(), arguments, None, data, data, callbacks=[Watcher()], rtx=ELASTIC)
            try:
                fitter.train(resume_from_checkpoint=resumes)
            finally:
                fitter.accelerator.ring.close()
        return fitter.lr_scheduler.state_dict()

    events, stop = [], None
    plateau, expected = run(False), events
    events, stop = [], step
    with pytest.raises(SystemExit), mock.patch("signal.raise_signal"):
        run(False)
    assert ("evaluation", step) not in events
    assert (run(True), events) == (plateau, expected)


def with_trainer(loader, folder, stop, resumes):
    class Module(L.LightningModule):
        def training_step(self, batch):
            return self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def on_train_batch_end(self, *_):
            if self.global_step == stop:
                trainer.save_checkpoint(folder / "run.ckpt")
                raise Crash

    (module := Module()).net = Noting()
    strategy, path = rtx.RTXStrategy(ELASTIC), folder / "run.ckpt" if resumes else None
    trainer = make_trainer(strategy=strategy, max_epochs=3, use_distributed_sampler=True)
    try:
        trainer.fit(module, loader, ckpt_path=path, **WEIGHTS_ONLY)
    except Crash:
        assert stop
    return module.net.seen


def with_fabric(loader, folder, stop, resumes):
    with fabric_for(rtx.fabric.RTXStrategy(ELASTIC)) as fabric:
        model, optimizer = fabric.setup(net := Noting(), torch.optim.SGD(net.parameters()))
        loader, state = fabric.setup_dataloaders(loader), {"it": optimizer, "epoch": 0, "step": 0}
        if resumes:
            fabric.load(folder / "run.ckpt", state, **WEIGHTS_ONLY)
        for state["epoch"] in range(state["epoch"], 3):  # noqa: B020
            for index, batch in enumerate(loader, 1):
                fabric.backward(model(**batch)["loss"])
                if index % fabric.strategy.plan.accumulation_steps == 0:
                    optimizer.step()
                    state["step"] += 1
                    if state["step"] == stop:
                        fabric.save(folder / "run.ckpt", state)
                        return net.seen
    return net.seen


def with_accelerate(loader, folder, stop, resumes, **settings):
    with accelerator_for(ELASTIC, **settings) as accelerator:
        optimizer = torch.optim.SGD((net := Noting()).parameters())
        model, optimizer, loader = accelerator.prepare(net, optimizer, loader)
        if resumes:
            accelerator.load_state(folder)
        for _ in range(loader.iteration, 3):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                if accelerator._session.state.steps == stop:
                    accelerator.save_state(folder)
                    return net.seen
    return net.seen


def without_a_dispatcher(*arguments):
    return with_accelerate(*arguments, dataloader_config=DataLoaderConfiguration(False, False))


def with_transformers(loader, folder, stop, resumes):
    import transformers

    class Stopper(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == stop:
                control.should_save = control.should_training_stop = True

    class Mine(rtx.transformers.RTXTrainer):
        def _get_train_sampler(self, *_):
            return loader.sampler

    with fresh_accelerate():
        settings = {"per_device_train_batch_size": 2, "dataloader_num_workers": loader.num_workers}
        settings |= {"remove_unused_columns": False, "max_steps": 12}
        arguments, net = training_arguments(folder, **settings), Noting()
        fitter = Mine(net, arguments, None, loader.dataset, callbacks=[Stopper()], rtx=ELASTIC)
        fitter.train(resume_from_checkpoint=resumes)
        fitter.accelerator.ring.close()
    return net.seen


FRONT_ENDS = [with_trainer, with_fabric, with_accelerate, with_transformers]


class Evens:
    """A sampler that depends on its seed and the epoch alone."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 48

    def __iter__(self):
        generator = torch.Generator().manual_seed(5 + self.epoch)
        return iter((2 * torch.randperm(48, generator=generator)).tolist())


def sampled(front_end, is_weighted, *arguments):
    torch.manual_seed(dist.get_rank() + arguments[-1])
    sampler = WeightedRandomSampler([1, 0] * 50, 48) if is_weighted else Evens()
    loader = DataLoader([{"numbers": n} for n in range(100)], 2, sampler=sampler)
    seen = gathered(front_end(loader, *arguments))
    numbers = [
        number for batches in zip(*seen, strict=True) for batch in batches for number in batch
    ]
    return [sorted(numbers[first : first + 12]) for first in range(0, len(numbers), 12)]


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("is_weighted", [True, False])
def test_a_sampler_is_rebatched_and_resumed_on_another_world_size(front_end, is_weighted, tmp_path):
    unbroken, first, second = (
        on_ranks(size, sampled, front_end, is_weighted, tmp_path, stop, resumes)[0]
        for size, stop, resumes in [(1, None, False), (2, 6, False), (3, None, True)]
    )
    assert (first + second, len(unbroken)) == (unbroken, 12)
    assert not any(number % 2 for step in unbroken for number in step)
    assert unbroken[:4] != unbroken[4:8]
    if not is_weighted:
        assert unbroken[0] == sorted(list(Evens())[:12])


class Counting(IterableDataset):
    """It goes on from its state, and notes where each pass starts."""

    def __init__(self, length, offset):
        self.length, self.offset, self.next, self.starts = length, offset, 0, []

    def __iter__(self):
        self.starts.append(self.next)
        while self.next < self.length:
            self.next += 1
            yield {"numbers": self.offset + self.next}
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class OwnState(DataLoader):
    """As torchdata's loader, it has the state itself."""

    def state_dict(self):
        return {"inner": self.dataset.next}

    def load_state_dict(self, state):
        self.dataset.next = state["inner"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("front_end", [*FRONT_ENDS, without_a_dispatcher])
@pytest.mark.parametrize(
    ("kind", "workers", "stop"),
    [(DataLoader, 0, 6), (OwnState, 0, 2), (DataLoader, 0, 4), (DataLoader, 1, 6)],
)
def test_a_stream_resumes_at_each_ranks_own_place(rank, tmp_path, front_end, kind, workers, stop):
    def run(stop, resumes):
        is_dealt = front_end not in (with_trainer, with_fabric)
        streams.append(Counting(48, 0) if is_dealt else Counting(24, 100 * rank))
        context = "fork" if workers else None
        loader = kind(streams[-1], 2, num_workers=workers, multiprocessing_context=context)
        return front_end(loader, tmp_path, stop, resumes)

    if workers:
        torch.multiprocessing.set_start_method("fork", force=True)  # transformers makes its loader
    streams = []
    unbroken = run(None, False)
    assert run(stop, False) + run(None, True) == unbroken
    assert len(unbroken) == 36
    if rank == 0 and not workers and stop != 4:
        assert streams[-1].starts[0] == streams[-1].length // 2


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("with_optimizer", [True, False])
def test_a_schedule_whose_pace_may_depend_on_the_world_size_warns(rank, world_size, with_optimizer):
    with (
        accelerator_for(ELASTIC, step_scheduler_with_optimizer=with_optimizer) as accelerator,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        optimizer = torch.optim.SGD(Noting().parameters())
        accelerator.prepare(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 5))
    said = sum("depends on the world size" in str(each.message) for each in caught)
    assert said == (with_optimizer and world_size > 1 and rank == 0)
