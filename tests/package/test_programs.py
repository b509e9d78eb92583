"""Whole programs that start their own ranks, or lack something."""

import re

import pytest

from tests.package.scripts import ROOT, run_forked, run_python

LAUNCHERS = """
import sys
sys.modules["triton"] = None  # importing it now fails. torch tries to, and does without.
import lightning as L
import torch
from torch.utils.data import DataLoader
from tests.trainer.kit import QUIET, WIDTH, Regressor

if __name__ == "__main__":
    for name in ["rtx_notebook", "rtx_spawn"]:
        module, data = Regressor(), torch.randn(64, WIDTH)
        before = module.loss(data).item()
        trainer = L.Trainer(strategy=name, accelerator="cpu", devices=2, max_epochs=2, **QUIET)
        trainer.fit(module, DataLoader(data, 8))
        assert module.loss(data) < before
        print(name, float(trainer.callback_metrics["rtx/compression_ratio"]))
"""

SPAWNED_WITH_OPTIONS = """
import multiprocessing
import lightning as L
import torch
from torch.utils.data import DataLoader
import lightning_rtx as rtx
from tests.trainer.kit import WIDTH, Regressor

if __name__ == "__main__":
    config = {"amp": {"enable": True, "level": "o2"}, "qat": {"enable": True}}
    config["sharding"] = {"enable": True, "stage": 3, "enable_tuning": True, "tuning_range": 3}
    config["tuning"] = {"enable": True}
    module, data = Regressor(), torch.randn(64, WIDTH)
    before = module.loss(data).item()
    # As "spawn", this pickles the Trainer for new ranks. But the imports are done only once.
    multiprocessing.set_forkserver_preload(["tests.preload"])
    strategy = rtx.RTXStrategy(config, start_method="forkserver")
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=2)
    trainer.fit(module, DataLoader(data, 8), DataLoader(data, 8))
    assert module.loss(data) < before
    assert not strategy.config.tuning.enable
    assert not module.net[0].weight.equal(module.net[0].weight.half().float())
    assert all(layer["input_scale"] > 0 for layer in rtx.export_quantized(module).values())
    trainer.test(module, DataLoader(data, 8), ckpt_path="best")
"""

NO_CACHE = """
from unittest import mock
from numba.core import caching
with mock.patch.object(caching._CacheLocator, "ensure_cache_path", side_effect=PermissionError):
    from tests.codecs.backends import Bound
    import torch
    print("sum", Bound("Numba", [(64, 64)]).round_trip(torch.ones(64, 64)).sum().round().item())
"""


@pytest.mark.slow
def test_spawned_ranks_bring_back_whole_masters_and_ranges(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNED_WITH_OPTIONS)
    output = run_forked("train.py", folder=tmp_path, PYTHONPATH=str(ROOT))
    assert "sharding stage 3" in output


@pytest.mark.slow
def test_the_spawning_and_forking_names_bring_the_weights_back(tmp_path):
    (tmp_path / "train.py").write_text(LAUNCHERS)
    output = run_python("train.py", folder=tmp_path, PYTHONPATH=str(ROOT))
    assert output.count("ring on Numba kernels") == 2
    assert re.search(r"rtx_notebook 3\.5", output)
    assert re.search(r"rtx_spawn 3\.5", output)


@pytest.mark.slow
def test_the_kernels_run_where_no_folder_is_writable(tmp_path):
    output = run_python("-c", NO_CACHE, folder=tmp_path, PYTHONPATH=str(ROOT))
    assert "Set NUMBA_CACHE_DIR" in output
    assert abs(float(re.search(r"sum ([\d.]+)", output)[1]) - 4096) < 20
