import re
from pathlib import Path

import pytest

from tests.package.scripts import ROOT, accelerate_launch, run_python, torchrun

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
    strategy = rtx.RTXStrategy(config, start_method="spawn")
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


def test_the_quickstart_learns_and_saves_bytes(tmp_path):
    output = run_python(ROOT / "examples/quickstart.py", folder=tmp_path)
    assert float(re.search(r"Accuracy: ([\d.]+)%", output)[1]) > 95
    assert float(re.search(r"([\d.]+) times fewer", output)[1]) > 3.5
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_quickstart_keeps_its_accuracy_at_8_bits(tmp_path):
    (tmp_path / "qat.yaml").write_text("qat: {enable: true}")
    plain, rounded = (
        float(re.search(r"Accuracy: ([\d.]+)%", output)[1])
        for output in (
            run_python(ROOT / "examples/quickstart.py", folder=tmp_path, LIGHTNING_RTX_CONFIG=name)
            for name in ("", "qat.yaml")
        )
    )
    assert rounded > plain - 1


@pytest.mark.slow
def test_spawned_ranks_bring_back_whole_masters_and_ranges(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNED_WITH_OPTIONS)
    output = run_python("train.py", folder=tmp_path, PYTHONPATH=str(ROOT))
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


@pytest.mark.slow
def test_the_readmes_code_runs(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "readme.py").write_text("\n".join(blocks))
    assert "lightning-rtx: 2 ranks" in run_python("readme.py", folder=tmp_path)


@pytest.mark.slow
def test_the_pytest_example_passes(tmp_path):
    assert "2 passed" in run_python(
        "-m", "pytest", ROOT / "examples/test_parity.py", folder=tmp_path
    )


@pytest.mark.slow
def test_the_gpt2_example_learns(tmp_path):
    """On a tiny GPT-2 with a token for each byte, so that nothing is downloaded."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))}
    transformers.GPT2Tokenizer(vocabulary, []).save_pretrained(tmp_path / "tiny")
    sizes = {
        "vocab_size": 257,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 2,
        "eos_token_id": 256,
        "bos_token_id": 256,
    }
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(
        tmp_path / "tiny"
    )
    script = ROOT / "examples/finetune_gpt2.py"
    output = torchrun(script, "saved", "--model", "tiny", folder=tmp_path, CUDA_VISIBLE_DEVICES="")
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", output).groups())
    assert after < before - 0.1  # 20 steps at a rate that is meant for fine-tuning
    assert (tmp_path / "saved/checkpoint-20/lightning_rtx.pt").exists()


def test_no_example_is_left_out():
    tested = Path(__file__).read_text()
    examples = {path.stem for path in (ROOT / "examples").glob("*.py")} - {"digits"}
    assert [name for name in examples if not re.search(rf'/{name}\.py|, "{name}"', tested)] == []


@pytest.mark.slow
def test_the_elastic_example_learns(tmp_path):
    output = run_python(ROOT / "examples/elastic.py", "saved", "--epochs", 6, folder=tmp_path)
    assert "global batch 96 as 1 x 32 x 3" in output
    assert float(re.search(r"Done after 114 steps. Training accuracy: ([\d.]+)%", output)[1]) > 90
    assert (tmp_path / "saved/last.ckpt").exists()


@pytest.mark.parametrize(
    ("launch", "script"),
    [(accelerate_launch, "with_accelerate"), (run_python, "with_fabric"), (torchrun, "with_ddp")],
)
@pytest.mark.slow
def test_the_front_ends_examples_learn(tmp_path, launch, script):
    output = launch(ROOT / f"examples/{script}.py", "saved", folder=tmp_path)
    assert float(re.search(r"Accuracy: ([\d.]+)%", output)[1]) > 94
    assert script == "with_ddp" or output.count("lightning-rtx: 2 ranks") == 1
