"""Every file in `examples/` runs, and does what it says."""

import importlib
import re
from functools import partial

import pytest

from tests.package.scripts import ROOT, accelerate_launch, run_forked, run_python

on_two_ranks = partial(run_forked, ranks=2)


def accuracy(output):
    return float(re.search(r"Accuracy: ([\d.]+)%", output)[1])


def quickstart(script, folder):
    """Lightning itself starts the second rank. At 8 bits the model keeps its accuracy."""
    output = run_python(script, folder=folder)
    assert accuracy(output) > 95
    assert float(re.search(r"([\d.]+) times fewer", output)[1]) > 3.5
    assert not list(folder.iterdir())
    (folder / "qat.yaml").write_text("qat: {enable: true}")
    rounded = on_two_ranks(script, folder=folder, LIGHTNING_RTX_CONFIG="qat.yaml")
    assert accuracy(rounded) > accuracy(output) - 1


def front_end(launch, script, folder):
    output = launch(script, "saved", folder=folder)
    assert accuracy(output) > 94
    assert script.stem == "with_ddp" or output.count("lightning-rtx: 2 ranks") == 1


def elastic(script, folder):
    output = run_forked(script, "saved", "--epochs", 6, folder=folder)
    assert "global batch 96 as 1 x 32 x 3" in output
    assert float(re.search(r"Done after 114 steps. Training accuracy: ([\d.]+)%", output)[1]) > 90
    assert (folder / "saved/last.ckpt").exists()


def pytest_file(script, folder):
    module = importlib.import_module(f"examples.{script.stem}")
    tests = [test for name, test in vars(module).items() if name.startswith("test_")]
    assert len(tests) == 2
    for test in tests:
        test()


def finetune_gpt2(script, folder):
    """On a tiny GPT-2 with a token for each byte, so that nothing is downloaded."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))}
    transformers.GPT2Tokenizer(vocabulary, []).save_pretrained(folder / "tiny")
    sizes = {
        "vocab_size": 257,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 2,
        "eos_token_id": 256,
        "bos_token_id": 256,
    }
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(folder / "tiny")
    output = run_forked(
        script, "saved", "--model", "tiny", folder=folder, ranks=2, CUDA_VISIBLE_DEVICES=""
    )
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", output).groups())
    assert after < before - 0.1  # 20 steps at a rate that is meant for fine-tuning
    assert (folder / "saved/checkpoint-20/lightning_rtx.pt").exists()


CHECKS = {
    "elastic": elastic,
    "finetune_gpt2": finetune_gpt2,
    "quickstart": quickstart,
    "test_parity": pytest_file,
    "with_accelerate": partial(front_end, accelerate_launch),
    "with_ddp": partial(front_end, on_two_ranks),
    "with_fabric": partial(front_end, on_two_ranks),
}
EXAMPLES = sorted({path.stem for path in (ROOT / "examples").glob("*.py")} - {"digits"})


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_does_what_it_says(name, tmp_path):
    assert name in CHECKS, "Give the new example a check."
    CHECKS[name](ROOT / f"examples/{name}.py", tmp_path)
