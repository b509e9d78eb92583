"""The config files and the whole-object pickles that releases wrote still open."""

import pickle
import re
import zipfile

import pytest
import torch
import yaml

import lightning_rtx as rtx
from tests.compare import noise
from tests.release import freeze, jobs

pytestmark = pytest.mark.parametrize("release", jobs.RELEASES, ids=lambda path: path.name)

MODULES = ["trainer_qat"] + [
    f"{front_end}_{kind}"
    for front_end in ("fabric", "accelerate")
    for kind in ("plain", "recompute", "o2", "lists")
]


def unpickled(release, name):
    return torch.load(release / "pickles" / f"{name}.pt", weights_only=False)


def assert_is_the_stored_config(config, release):
    """Fields and sections that are newer than the release must have their defaults."""
    expected = freeze.config_of(release)
    assert (config, config.to_dict()) == (expected, expected.to_dict())


def test_a_saved_config_opens_whole(release):
    config = rtx.RTXConfig.load(release / "config.yaml")
    assert_is_the_stored_config(config, release)
    for name, fields in yaml.safe_load((release / "config.yaml").read_text()).items():
        assert config.to_dict()[name].items() >= fields.items()


def test_a_pickled_config_and_plan_open(release):
    config = pickle.loads((release / "pickles/config.pkl").read_bytes())
    assert_is_the_stored_config(config, release)
    with pytest.raises(rtx.ConfigError, match=r"ring\.streams=0"):
        config.ring.streams = 0
    plan = pickle.loads((release / "pickles/plan.pkl").read_bytes())
    assert plan == rtx.BatchPlan(12, 3, 2, 2, [1, 2, 3])
    assert "12 as 2 x 3 x 2" in str(plan)


def test_a_checkpoint_with_a_config_in_its_hyper_parameters_opens(release):
    path = release / "pickles/hyper_parameters.ckpt"
    module = freeze.Configured.load_from_checkpoint(path, "cpu", weights_only=False)
    assert_is_the_stored_config(module.hparams.config, release)
    trained = unpickled(release, "trainer_qat")
    assert jobs.flat(module.net.state_dict()).equal(jobs.flat(trained.state_dict()))


@pytest.mark.parametrize("name", MODULES)
def test_a_pickled_module_computes_the_same_and_can_be_trained_and_saved(release, name):
    net, expected = unpickled(release, name), unpickled(release, "outputs")[name]
    torch.testing.assert_close(freeze.output_of(net), expected)
    torch.testing.assert_close(freeze.output_of(pickle.loads(pickle.dumps(net))), expected)
    net.load_state_dict(net.state_dict())
    net.train()(noise(2, 5, 8, dtype=net[0].weight.dtype)).sum().backward()
    assert all(parameter.grad.any() for parameter in net.parameters())


def test_a_pickled_stand_in_for_ddp_calls_its_module(release):
    wrapper, net, values = unpickled(release, "wrapper"), freeze.small_net(), noise(0, 5, 8)
    assert list(wrapper.state_dict()) == [f"module.{name}" for name in net.state_dict()]
    for each in (wrapper, pickle.loads(pickle.dumps(wrapper))):
        assert each(values).equal(net(values))


def test_a_pickled_qat_module_exports_what_it_computes(release):
    net, values = unpickled(release, "trainer_qat"), noise(3, 5, 8) * 2
    layer = rtx.export_quantized(net)["0"]
    rounded = (values / layer["input_scale"]).round().clamp(-7, 7) * layer["input_scale"]
    expected = rounded @ (layer["weight"] * layer["weight_scale"]).T + layer["bias"]
    torch.testing.assert_close(net.eval()[0](values), expected)


def test_no_stored_file_holds_a_path_of_the_machine_that_wrote_it(release):
    for path in filter(lambda path: path.is_file(), release.rglob("*")):
        content = path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                content = b"".join(map(archive.read, archive.namelist()))
        assert not re.search(rb"/(tmp|home|root|work|Users)/|site-packages", content), path
