"""A copy or a pickle of a transformed model is an ordinary module, outside the run."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import lightning_rtx as rtx
from tests.compare import noise
from tests.release.jobs import make_fabric

pytestmark = pytest.mark.ranks(2)
BF16 = {"enable": True, "dtype": "bf16"}
RECOMPUTE = {"recompute": {"enable": True, "checkpoints": ["0", "1"]}}
QAT = {"qat": {"enable": True, "weight_bits": 3}}
CONFIGS = {
    "o2": {"amp": BF16 | {"level": "o2"}},
    "o3": {"amp": BF16 | {"level": "o3"}},
    "lists": {"amp": BF16 | {"custom_black_varnames": ["2"], "custom_black_list": ["gelu"]}},
    "recompute": RECOMPUTE,
    "qat": QAT,
    "all": {"amp": BF16 | {"level": "o2"}} | RECOMPUTE | QAT,
}


def trained(config):
    """The run is still open. The last layer is frozen, and has a trained one's shape."""
    net = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.GELU()), nn.Linear(8, 8))
    net[2].requires_grad_(False)
    fabric = make_fabric(config)
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    fabric.backward(model(noise(0, 4, 8)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    return net, model


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_copy_computes_the_same_with_its_own_weights(name):
    net, _model = trained(CONFIGS[name])
    inputs = noise(1, 4, 8).to(net[0].weight.dtype)
    expected = net.eval()(inputs)
    for duplicate in (
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        saved_and_loaded,
        lambda module: saved_and_loaded(copy.deepcopy(module)),
        lambda module: torch.optim.swa_utils.AveragedModel(module).module,
    ):
        twin = duplicate(net)
        twin.load_state_dict(net.state_dict())
        assert twin(inputs).equal(expected)
        twin(inputs).sum().backward()
        assert [p.grad is not None for p in twin.parameters()] == [True] * 4 + [False] * 2
        assert all(p.grad is None for p in net.parameters())
        nn.init.zeros_(twin[0].weight)
        assert not twin(inputs).equal(expected)
        assert net(inputs).equal(expected)


@pytest.mark.parametrize("name", ["o2", "lists", "recompute"])
def test_a_pickle_does_not_name_this_package(name):
    net, _model = trained(CONFIGS[name])
    for value in (net, copy.deepcopy(net), net.state_dict(), copy.deepcopy(net).state_dict()):
        names = [str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(value))]
        assert not (ours := [name for name in names if name.startswith("lightning_rtx")]), ours
    torch.save(net.state_dict(), file := io.BytesIO())
    assert (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True).keys() == net.state_dict().keys()
    )


def test_a_pickled_qat_model_exports_the_same():
    net, _model = trained(QAT)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = rtx.export_quantized(saved_and_loaded(net))
    torch.testing.assert_close(found, rtx.export_quantized(net))


def test_a_compiled_qat_model_still_rounds_and_warns_of_its_graph_breaks():
    net, _model = trained(QAT)
    inputs = noise(1, 4, 8)
    with pytest.warns(match="qat breaks the graph"):
        found = torch.compile(net.eval(), backend="eager")(inputs)
    assert found.equal(net(inputs))


WITHOUT_THE_PACKAGE = """
import sys, torch
sys.modules["lightning_rtx"] = None
net = torch.load(sys.argv[1], weights_only=False)
inputs = torch.ones(2, 8, dtype=torch.bfloat16)
assert net[0](inputs).equal(torch.nn.functional.linear(inputs, net[0].weight, net[0].bias))
net(inputs).sum().backward()
"""


@pytest.mark.slow
def test_without_this_package_a_qat_model_opens_unrounded_and_warns(rank, tmp_path):
    net, _model = trained(CONFIGS["all"])
    if rank == 0:
        torch.save(net, path := tmp_path / "net.pt")
        command = [sys.executable, "-c", WITHOUT_THE_PACKAGE, path]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert "Without lightning-rtx, it rounds nothing" in done.stderr
