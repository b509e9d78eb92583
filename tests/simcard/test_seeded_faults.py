"""The simulator catches faults that are planted in the package's CUDA code."""

import inspect
import pkgutil
import sys
import textwrap
import warnings
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from lightning_rtx._session import replicas
from lightning_rtx.testing import spawn
from tests.harness import Job, core, sharded

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

LOCAL_STEPS = {"local_steps": {"enable": True, "every": 2}}


class Fault(NamedTuple):
    method: str
    old: str
    new: str
    config: dict
    symptom: str


FAULTS = {
    "no join": Fault(
        "_comm.executors:SideStreams.rejoin", "caller.wait_stream(stream)", "pass", {}, "race"
    ),
    "no wait for the gradients": Fault(
        "_comm.executors:SideStreams.switch", "for event in mark:", "for event in ():", {}, "race"
    ),
    "no wait for NCCL": Fault(
        "_comm.links:CollectiveLink.wait", "for work in works:", "for work in ():", {}, "race"
    ),
    "no wait for the weights": Fault(
        "_comm.executors:SideStreams.wait_for", "in mark:", "in ():", sharded(3), "race"
    ),
    "a CPU tensor to NCCL": Fault(
        "_comm.communicator:Communicator.comm_device",
        'if "cpu" in self.backends or not self.backends:',
        "if True:",
        {},
        "No backend type associated with device type cpu",
    ),
    "numpy on the card": Fault(
        "_comm.communicator:Communicator.gather", ".cpu()", "", {}, "to numpy"
    ),
    "an event read early": Fault(
        "_comm.stopwatch:Stopwatch.read_speed",
        "(is_card and not",
        "(False and not",
        {"amp": {"enable": True}},
        "must be completed",
    ),
    "pinned state read early": Fault(
        "_local_steps.outer:OuterOptimizer.wait",
        "torch.cuda.synchronize(self._device)",
        "pass",
        LOCAL_STEPS,
        "The workers differ in the shared weights",
    ),
    "offload steps early": Fault(
        "_params.masters:Masters.copy_for_step",
        ".copy_(rows.detach())",
        ".copy_(rows.detach(), True)",
        {"offload": {"enable": True}},
        "differ in|not equal",
    ),
}


def train(config):
    return core(Job(), config, "cuda").weights


def compare_with_a_sound_run(rank, fault):
    path, _, name = fault.method.rpartition(".")
    owner = pkgutil.resolve_name(f"lightning_rtx.{path}")
    source, made = textwrap.dedent(inspect.getsource(getattr(owner, name))), {}
    assert fault.old in source, "the fault's line has changed"
    exec(source.replace(fault.old, fault.new), vars(sys.modules[owner.__module__]), made)
    replicas.EVERY_STEPS = 1
    warnings.filterwarnings("error", ".* differ in ")
    expected = train(fault.config)
    with mock.patch.object(owner, name, made[name]):
        found = train(fault.config)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails_the_run(name):
    fault = FAULTS[name]
    with pytest.raises(RuntimeError, match=fault.symptom) as caught:
        spawn(compare_with_a_sound_run, 2, fault, backend="nccl", timeout=60)
    assert "expected = train(" not in str(caught.value)
