"""Somebody else's script, whose base is larger than its cards, under `lightning-rtx run`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import transformers
from safetensors.torch import load_file

import lightning_rtx as rtx
from tests.frozen.models import assert_same_bits, frozen
from tests.harness import exact
from tests.package.scripts import ROOT, free_port, run_python

pytestmark = [pytest.mark.slow]
SCRIPT = Path(__file__).with_name("script.py")


def train(how, name, config, folder, script=SCRIPT, **environment):
    rtx.RTXConfig(**config).save(folder / f"{name}.yaml")
    torchrun = f"-m torch.distributed.run --nproc-per-node=2 --master-port={free_port()}"
    command = ["-m", "lightning_rtx", "run", "--config", f"{name}.yaml", sys.executable]
    command += [*torchrun.split(), "--master-addr=127.0.0.1", script, how, name]
    run_python(*command, folder=folder, HF_HUB_OFFLINE="1", TORCHDYNAMO_DISABLE="1", **environment)
    return json.loads((folder / name / "found.json").read_text())


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.timeout(500)
@pytest.mark.parametrize("how", ["moved", "device_map", "4bit", "8bit"])
def test_it_trains_generates_saves_and_merges_with_the_bits_of_a_resident_base(how, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 32}
    config = transformers.LlamaConfig(vocab_size=64, num_attention_heads=2, **sizes)
    base = transformers.LlamaForCausalLM(config)
    base.save_pretrained(tmp_path / "base")
    card = base.num_parameters() * 0.55  # less than the base takes even in 4 bits
    expected = train(how, "resident", exact(), tmp_path)
    gib = str(card * (3 if how in ("moved", "device_map") else 1) / 2**30)
    found = train(how, "offloaded", frozen(resident_gib="auto"), tmp_path, SIMCARD_GIB=gib)
    assert (found["losses"], found["text"]) == (expected["losses"], expected["text"])
    for name in ("adapter/adapter_model.safetensors", "merged/model.safetensors"):
        assert_same_bits(*(load_file(tmp_path / run / name) for run in ("offloaded", "resident")))


@pytest.mark.gpu
@pytest.mark.simulated
def test_a_script_with_its_own_ddp_trains_a_model_that_is_larger_than_its_card(tmp_path):
    script = SCRIPT.with_name("ddp_script.py")
    expected = train("", "resident", exact(), tmp_path, script)
    config, half = frozen(resident_gib="auto"), str(20 * 256 * 256 * 4 / 2**30)
    assert train("", "offloaded", config, tmp_path, script, SIMCARD_GIB=half) == expected


HOLDING = """
import time
from tests.frozen.models import frozen, running
with running(frozen(), "cpu"):
    print(flush=True)
    time.sleep(100)
"""


def test_a_killed_run_leaves_no_shared_memory():
    """Memory without a name is freed with its last descriptor, however its process ends."""
    with subprocess.Popen([sys.executable, "-c", HOLDING], cwd=ROOT, stdout=subprocess.PIPE) as run:
        try:
            run.stdout.readline()
            links = list(Path(f"/proc/{run.pid}/fd").iterdir())
            ours = [link for link in links if "lightning-rtx" in os.readlink(link)]
            assert [link.stat().st_nlink for link in ours] == [0]
            assert not psutil.Process(run.pid).children()
        finally:
            run.send_signal(signal.SIGKILL)
