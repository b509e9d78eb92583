import pickle
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning_utilities.core import rank_zero
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import lightning_rtx as rtx
from tests.compare import assert_same_on_all_ranks, bits
from tests.harness.frameworks import stock_ddp
from tests.trainer.kit import (
    EXACT,
    WIDTH,
    Regressor,
    as_loader,
    assert_close,
    batches,
    fit,
    make_trainer,
)


class Frozen(Regressor):
    def __init__(self):
        super().__init__()
        self.net[0].weight.requires_grad_(False)


class Tied(Regressor):
    def __init__(self):
        super().__init__()
        self.net[2].weight = self.net[0].weight


class Unused(Regressor):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(WIDTH, WIDTH)


class MixedDtypes(Regressor):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(WIDTH, WIDTH, dtype=torch.float64)

    def forward(self, inputs):
        return self.wide(self.net(inputs).double())


class Sparse(Regressor):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, WIDTH, sparse=True)

    def forward(self, inputs):
        return self.net(inputs + self.table(inputs.argmax(1) % 20))


class Manual(Regressor):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Memory(Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, *_, **__):
        pass


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "ddp_kwargs", "trainer_kwargs"),
    [
        (Regressor, {}, {}),
        (Regressor, {}, {"accumulate_grad_batches": 2}),
        (Regressor, {"static_graph": True}, {}),
        (Regressor, {}, {"precision": "64-true"}),
        (Frozen, {}, {}),
        (Tied, {}, {}),
        (Unused, {"find_unused_parameters": True}, {}),
        (MixedDtypes, {}, {}),
        (Sparse, {}, {}),
        (Manual, {}, {}),
    ],
)
def test_training_follows_stock_ddp(rank, device, backend, kind, ddp_kwargs, trainer_kwargs):
    if kind is Sparse and backend == "nccl":
        return  # NCCL has no sparse all-reduce, under stock DDP either
    stock = kind()
    fit(stock, batches(rank), device, stock_ddp(DDPStrategy, **ddp_kwargs), **trainer_kwargs)
    for config, tolerance in [(EXACT, 1e-6), ({}, 2e-3), ({"ring": {"enable": False}}, 1e-6)]:
        ours = kind()
        fit(ours, batches(rank), device, rtx.RTXStrategy(config, **ddp_kwargs), **trainer_kwargs)
        assert_close(ours, stock, tolerance)
        assert_same_on_all_ranks(ours.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("precision", "ratio"), [("32-true", 3.55), ("bf16-true", 1.85)])
def test_metrics_reach_loggers_with_the_ratio_against_the_own_dtype(rank, device, precision, ratio):
    module, logger = Regressor(), Memory()
    trainer = fit(
        module,
        batches(rank),
        device,
        "rtx",
        precision=precision,
        logger=logger,
        log_every_n_steps=1,
    )
    metrics = trainer.callback_metrics
    assert float(metrics["rtx/compression_ratio"]) == pytest.approx(ratio, abs=0.05)
    assert 4 * metrics["rtx/bytes_sent"] == trainer.strategy.ring.stats.bytes_sent
    assert metrics["rtx/comm_wait_ms"] > 0
    assert metrics["rtx/comm_host_ms"] > 0
    assert [step for step, row in logger.rows if "rtx/bytes_sent" in row] == [0, 1, 2, 3]
    assert_same_on_all_ranks(module.parameters())


@pytest.mark.ranks(2)
def test_accumulation_exchanges_once_a_step(rank, device):
    sent = [
        fit(Regressor(), batches(rank), device, accumulate_grad_batches=k).strategy.ring.stats
        for k in (1, 4)
    ]
    assert sent[0].bytes_sent == 4 * sent[1].bytes_sent


@pytest.mark.ranks(1, 2)
def test_every_entry_point_and_a_second_fit(rank, device):
    module, loader = Regressor(), as_loader(batches(rank))
    trainer = make_trainer(device, "rtx")
    (before,) = trainer.validate(module, loader, verbose=False)
    trainer.fit(module, loader, loader)
    (between,) = trainer.test(module, loader, verbose=False)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader)
    (after,) = trainer.test(module, loader, verbose=False)
    assert after["loss"] < between["loss"] < before["loss"]
    assert len(trainer.predict(module, loader)) == 4
    assert_same_on_all_ranks(module.parameters())
    assert pickle.loads(pickle.dumps(trainer.strategy.config)) == rtx.RTXConfig()


@pytest.mark.ranks(2)
def test_rank_0_prints_one_start_line(rank):
    # The logger is that of whichever Lightning package this process imported last.
    with mock.patch.object(rank_zero.log, "info") as info:
        fit(Regressor(), batches(rank), strategy="rtx")
    lines = [call.args[0] for call in info.call_args_list if "lightning-rtx" in call.args[0]]
    assert len(lines) == (rank == 0)
    assert all("2 ranks on cpu, int8 ring on Numba kernels, precision 32" in line for line in lines)


@pytest.mark.ranks(2)
def test_ranks_with_other_models_or_configs_all_get_the_difference(rank, device):
    with pytest.raises(rtx.RingError, match=r"parameter spare\.weight: absent on rank 0"):
        fit(Unused() if rank else Regressor(), batches(rank), device)
    with pytest.raises(rtx.RingError, match=r"ring\.enable"):
        fit(Regressor(), batches(rank), device, rtx.RTXStrategy({"ring": {"enable": bool(rank)}}))


@pytest.mark.ranks(2)
def test_combinations_that_cannot_work_are_refused_by_name(rank):
    with pytest.raises(rtx.ConfigError, match="static_graph"):
        fit(Regressor(), [], "cpu", rtx.RTXStrategy(static_graph=True), accumulate_grad_batches=2)
    with pytest.raises(rtx.ConfigError, match="ddp_comm_hook"):
        fit(Regressor(), [], "cpu", rtx.RTXStrategy(ddp_comm_hook=fp16_compress_hook))


@pytest.mark.ranks(2)
def test_the_bucket_size_does_not_change_the_weights(rank, device):
    modules = Regressor(), Regressor()
    for module, kwargs in zip(modules, [{}, {"bucket_cap_mb": 0.001}], strict=True):
        fit(module, batches(rank), device, rtx.RTXStrategy(**kwargs))
    assert bits(modules[0].parameters()) == bits(modules[1].parameters())


@pytest.mark.parametrize(
    ("name", "start"), [("rtx", "popen"), ("rtx_spawn", "spawn"), ("rtx_notebook", "fork")]
)
@pytest.mark.parametrize("suffix", ["", "_find_unused_parameters_true"])
def test_the_registered_names(name, start, suffix):
    strategy = L.Trainer(strategy=name + suffix, accelerator="cpu", logger=False).strategy
    assert type(strategy) is rtx.RTXStrategy
    assert strategy._start_method == start
    assert strategy._ddp_kwargs.get("find_unused_parameters", False) == bool(suffix)
    assert type(StrategyRegistry.get("ddp")) is DDPStrategy


def test_a_misspelt_or_misplaced_keyword_is_refused():
    with pytest.raises(rtx.ConfigError, match="Did you mean 'find_unused_parameters'"):
        rtx.RTXStrategy(find_unused_parameter=True)
    with pytest.raises(rtx.ConfigError, match="belongs in the config"):
        rtx.RTXStrategy(compression="none")
