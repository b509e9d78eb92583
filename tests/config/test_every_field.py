import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from tests.compare import noise
from tests.trainer.kit import QUIET, WIDTH, Regressor

UNUSUAL = {
    "ring": {
        "compression": "int4",
        "algorithm": "ring",
        "buffer_size": 512,
        "error_feedback": True,
        "timeout": 1e-5,
        "bucket_mb": 0.5,
    },
    "amp": {
        "dtype": "bfloat16",
        "level": "o3",
        "max_loss_scaling": 1e20,
        "custom_white_list": ["softmax"],
        "custom_black_list": ["exp"],
        "custom_black_varnames": ["*.norm", "1e4", "no", "010", "ü"],
    },
    "elasticity": {
        "global_batch_size": 8,
        "max_train_batch_size": 9,
        "micro_batch_sizes": [1, 2],
        "version": 0.1,
        "shares": [3, 0.5],
        "model_parallel_size": 1,
    },
    "report": {"path": "ü/report.html"},
    "recompute": {"checkpoints": ["blocks.*", "0"]},
    "offload": {"resident_gib": [12, 0.5]},
    "sharding": {
        "partition_algor": "use_order",
        "tuning_range": [3, 1],
        "param_compression": "int4",
    },
    "qat": {"not_quant_pattern": [], "algo": "abs_max"},
}


def unusual():
    """Every field that can differ from its default does."""
    config = rtx.RTXConfig(**UNUSUAL)
    for name, section in config:
        for field, value in section:
            if field not in UNUSUAL.get(name, {}):
                other = value + 1 if isinstance(value, int) else value * 0.75 or 1
                setattr(section, field, not value if isinstance(value, bool) else other)
    return config


@pytest.mark.parametrize("name", ["rtx.yaml", "rtx.json"])
def test_every_field_comes_back_from_a_file(tmp_path, name):
    unusual().save(tmp_path / name)
    assert rtx.RTXConfig.load(tmp_path / name) == unusual() == rtx.RTXConfig(**unusual().to_dict())


def test_a_file_that_0_1_0_saved_opens_whole():
    path = Path(__file__).parents[1] / "data/config_0.1.0.yaml"
    found = rtx.RTXConfig.load(path).to_dict()
    for name, fields in yaml.safe_load(path.read_text()).items():
        assert found[name].items() >= fields.items()


def test_two_configs_never_share_a_list():
    given = ["softmax"]
    first = rtx.RTXConfig(amp={"custom_white_list": given})
    others = [copy.copy(first), first.model_copy(), rtx.RTXConfig(amp=first.amp), rtx.RTXConfig()]
    as_dict = first.to_dict()
    first.amp.custom_white_list.append("exp")
    first.qat.not_quant_pattern.append("head")
    assert given == as_dict["amp"]["custom_white_list"] == ["softmax"]
    assert [other.amp.custom_white_list for other in others] == [given] * 3 + [[]]
    assert all(other.qat.not_quant_pattern == ["skip_quant"] for other in others)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("amp: {level: O2, dtype: BF16}", {"amp": {"level": "o2", "dtype": "bfloat16"}}),
        ("amp: {dtype: fp16, incr_every_n_steps: 1e4}", {"amp": {"incr_every_n_steps": 10_000}}),
        ("sharding:\nqat: {weight_bits: '4'}", {"qat": {"weight_bits": 4}}),
        ("sharding: {degree: 010, stage: '2'}", {"sharding": {"degree": 10, "stage": 2}}),
        (
            "ring: {timeout: 1:30, buffer_size: 1_000}",
            {"ring": {"timeout": 90, "buffer_size": 1000}},
        ),
        ("recompute:\n  checkpoints:\n", {}),
        ("recompute: {checkpoints: Block}", {"recompute": {"checkpoints": ["Block"]}}),
        ("recompute: {checkpoints: [0, 1]}", {"recompute": {"checkpoints": ["0", "1"]}}),
    ],
)
def test_the_ways_in_which_people_write_values(tmp_path, text, expected):
    (tmp_path / "rtx.yaml").write_text(text)
    assert rtx.RTXConfig.load(tmp_path / "rtx.yaml") == rtx.RTXConfig(**expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("amp:\n  decr_ratio: 0,5", "amp.decr_ratio='0,5'"),
        ('{"amp": {"decr_ratio": 0,5}}', "amp.decr_ratio=0,5"),
        ("sharding: {stage: 4}", "sharding.stage=4"),
        ("sharding: {tuning_range: [1, 7]}", r"sharding.tuning_range=\[1, 7\]"),
        ("sharding: {segment_broadcast_mb: 4}", "mean 'sharding.segment_broadcast_MB'"),
        ("qat: {weight_bits: 1}", "qat.weight_bits=1"),
        ("qat: {algo: KL}", "qat.algo='KL'"),
    ],
)
def test_a_bad_value_is_named_with_its_file(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(rtx.ConfigError, match=rf"bad\.yaml: .*{message}"):
        rtx.RTXConfig.load(tmp_path / "bad.yaml")


def test_hydra_makes_the_strategy():
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    for config in (
        unusual().to_dict(),
        {"_target_": "lightning_rtx.RTXConfig"} | unusual().to_dict(),
    ):
        node = {"_target_": "lightning_rtx.RTXStrategy", "config": config, "static_graph": True}
        assert instantiate(OmegaConf.create(node)).config == unusual()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("is_inline", [True, False])
def test_lightning_cli_makes_the_strategy_and_saves_it(tmp_path, is_inline):
    from lightning.pytorch.cli import LightningCLI

    def note(layer, _):
        ddp = cli.trainer.strategy.model
        buckets = ddp.bucket_bytes_cap, ddp.gradient_as_bucket_view
        seen.append((ddp.find_unused_parameters, *buckets, layer.weight.dtype))

    config = rtx.RTXConfig(sharding={"stage": 3}, recompute={"checkpoints": ["net.*"]})
    config.save(tmp_path / "rtx.yaml")
    given = config.to_dict() if is_inline else str(tmp_path / "rtx.yaml")
    strategy = {
        "class_path": "lightning_rtx.RTXStrategy",
        "init_args": {
            "config": given,
            "find_unused_parameters": True,
            "process_group_backend": "gloo",
        },
    }
    callback = {
        "class_path": "lightning_rtx.ElasticityCallback",
        "init_args": {"global_batch_size": 8},
    }
    plugin = {
        "class_path": "lightning_rtx.RTXPrecision",
        "init_args": {"precision": "bf16-mixed"},
        "dict_kwargs": {"level": "o2"},
    }
    trainer = {
        "accelerator": "cpu",
        "strategy": strategy,
        "callbacks": [callback],
        "plugins": [plugin],
        "max_steps": 1,
        **QUIET,
    }
    text = yaml.safe_dump({"trainer": trainer})
    for _ in range(2):
        (tmp_path / "run.yaml").write_text(text)
        with mock.patch("sys.argv", ["train.py"]):
            cli = LightningCLI(
                Regressor,
                run=False,
                args=["-c", str(tmp_path / "run.yaml")],
                save_config_callback=None,
                seed_everything_default=False,
            )
        assert cli.trainer.strategy.config == config
        text, seen = cli.parser.dump(cli.config), []
        cli.model.net[0].register_forward_pre_hook(note)
        cli.trainer.fit(cli.model, DataLoader(noise(0, 8, WIDTH), 4))
        # The plan takes two micro-batches, and o2 makes the weights half.
        assert seen == [(True, 1 << 20, True, torch.bfloat16)] * 2
