import warnings

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, Subset

import lightning_rtx as rtx
from tests.compare import bits
from tests.elastic.kit import DATA, VALIDATION, CrashAt, Noting, shuffled, train, trained_on
from tests.pools import on_ranks
from tests.trainer.kit import WIDTH, make_trainer
from tests.versions import WEIGHTS_ONLY


def leg(workers, resume, stop, path):
    context = "fork" if workers else None
    loader = DataLoader(
        DATA,
        2,
        shuffle=True,
        num_workers=workers,
        multiprocessing_context=context,
        persistent_workers=workers == 2,
    )
    callbacks = [CrashAt("on_train_batch_end", stop, path)] if stop else []
    module, _, _ = train(loader=loader, callbacks=callbacks, fit={"ckpt_path": resume})
    return dict(module.seen), module.state_dict()


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_run_resumed_on_2_then_3_then_1_ranks_is_the_unbroken_run(workers, tmp_path):
    seen, resume = {}, None
    # The first stop is in the middle of step 2, and the second at the end of step 5.
    for size, stop in [(2, 7), (3, 7), (1, None)]:
        results = on_ranks(size, leg, workers, resume, stop, path := tmp_path / f"{size}.ckpt")
        for step in results[0][0]:
            seen[step] = set().union(*(theirs[step] for theirs, _ in results))
        assert min(results[0][0]) == {2: 0, 3: 2, 1: 6}[size]
        resume = path
    assert list(seen.values()) == shuffled(range(3))
    expected = trained_on(shuffled(range(3))).state_dict()
    torch.testing.assert_close(results[0][1], expected, atol=1e-5, rtol=0)


class Stateful(Noting):
    """With statistics, and a scheduler of every kind."""

    def __init__(self):
        super().__init__()
        self.norm = nn.InstanceNorm1d(4, track_running_stats=True)

    def forward(self, inputs):
        return self.net(self.norm(inputs.view(-1, 4, WIDTH // 4)).flatten(1))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        kinds = torch.optim.lr_scheduler
        plateau = kinds.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, factor=0.7)
        return [optimizer], [
            {"scheduler": kinds.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": kinds.ExponentialLR(optimizer, 0.8)},
            *([{"scheduler": plateau, "monitor": "loss"}] if self.has_plateau else []),
        ]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("hook", "calls", "has_plateau"),
    [
        ("on_train_batch_end", 2, True),  # a step's end
        ("on_train_batch_end", 10, True),  # a step's middle
        ("on_train_batch_end", 7, True),  # an epoch's last batch
        ("on_train_batch_start", 8, True),
        ("on_before_optimizer_step", 4, True),
        ("on_validation_end", 2, True),
        ("on_train_epoch_end", 2, True),
        ("on_train_epoch_start", 2, True),
        ("on_train_start", 1, True),
    ],
)
def test_the_same_world_size_goes_on_bit_for_bit(rank, device, tmp_path, hook, calls, has_plateau):
    def run(*callbacks, path=None):
        module = Stateful()
        module.has_plateau = has_plateau
        _, trainer, _ = train(
            device,
            module,
            callbacks=callbacks,
            strategy=rtx.RTXStrategy({"amp": {"enable": True, "incr_every_n_steps": 5}}),
            fit={"val_dataloaders": VALIDATION, "ckpt_path": path, **WEIGHTS_ONLY},
        )
        counters = trainer.global_step, trainer.fit_loop.epoch_loop._batches_that_stepped
        state = [*module.parameters(), *(module.buffers() if rank == 0 else ())]
        return bits(state), counters, trainer.current_epoch, trainer.scaler.state_dict()

    path = tmp_path / "run.ckpt"
    run(CrashAt(hook, calls, path))
    assert run(path=path) == run()


@pytest.mark.ranks(2)
def test_two_resumes_from_one_file_after_max_steps(tmp_path):
    class Fixed(Noting):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def run(max_steps):
        saver = ModelCheckpoint(tmp_path, every_n_train_steps=1, save_last=True, save_top_k=0)
        module, trainer, _ = train(
            module=Fixed(),
            callbacks=[saver],
            enable_checkpointing=True,
            max_epochs=2,
            max_steps=max_steps,
            fit={"ckpt_path": "last"},
        )
        trainer.save_checkpoint(tmp_path / "last.ckpt")  # the epoch now counts as done
        return module

    assert [sorted(run(steps).seen) for steps in (2, 4, 5)] == [[0, 1], [2, 3], [4]]
    unbroken, _, _ = train(module=Fixed(), max_epochs=2)
    assert bits(run(-1).parameters()) == bits(unbroken.parameters())


@pytest.mark.ranks(2)
def test_a_checkpoint_of_another_batch_or_dataset_is_refused_with_both_values(tmp_path):
    train(callbacks=[CrashAt("on_train_batch_end", 2, path := tmp_path / "run.ckpt")])
    for message, settings in [
        ("global batch is 12, and this run's is 8", {"fields": {"global_batch_size": 8}}),
        ("length is 37, and this run's is 30", {"loader": DataLoader(Subset(DATA, range(30)), 3)}),
        ("shuffle is True, and this run's is False", {"loader": DataLoader(DATA, 3)}),
    ]:
        with pytest.raises(rtx.ElasticityConfigError, match=message):
            train(fit={"ckpt_path": path}, **settings)


@pytest.mark.ranks(2)
def test_checkpoints_pass_to_and_from_stock_lightning(rank, tmp_path):
    path, loader = tmp_path / "run.ckpt", DataLoader(DATA, 6, shuffle=True)
    train(loader=loader, max_epochs=1)[1].save_checkpoint(path)
    stock = make_trainer(strategy=DDPStrategy(), max_epochs=2, use_distributed_sampler=True)
    stock.fit(Noting(), loader, ckpt_path=path, **WEIGHTS_ONLY)
    stock.save_checkpoint(path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module, _, _ = train(loader=loader, fit={"ckpt_path": path})
    assert sorted(module.seen) == [8, 9, 10, 11]
    assert sum("saved without elasticity" in str(w.message) for w in caught) == (rank == 0)
