import json

import pytest

import lightning_rtx as rtx

ELASTICITY = {"enabled": True, "max_train_batch_size": 2000, "micro_batch_sizes": [2, 4, 6]}


def test_a_real_file_is_carried_over_and_the_rest_is_listed(tmp_path):
    content = {
        "fp16": {
            "enabled": True,
            "auto_cast": False,
            "loss_scale": 0,
            "initial_scale_power": 32,
            "loss_scale_window": 500,
            "hysteresis": 3,
            "consecutive_hysteresis": True,
            "min_loss_scale": 0.5,
        },
        "bf16": {"enabled": False},
        "elasticity": ELASTICITY | {"min_time": 20},
        "zero_optimization": {"stage": 2},
        "gradient_clipping": 1.0,
        "train_batch_size": "auto",
    }
    (tmp_path / "ds.json").write_text(json.dumps(content))
    with pytest.warns(
        UserWarning, match=r": fp16\.auto_cast, zero_optimization, gradient_clipping\.$"
    ):
        config = rtx.RTXConfig.from_deepspeed(tmp_path / "ds.json")
    assert config == rtx.RTXConfig(
        elasticity=ELASTICITY | {"min_time": 20, "version": 0.2},
        amp={
            "enable": True,
            "init_loss_scaling": 2**32,
            "max_loss_scaling": 2**32,
            "min_loss_scaling": 0.5,
            "incr_every_n_steps": 500,
            "decr_every_n_nan_or_inf": 3,
            "consecutive_overflows": True,
            "decr_ratio": 0.5,
        },
    )
    config.save(tmp_path / "rtx.yaml")
    assert rtx.RTXConfig.load(tmp_path / "rtx.yaml") == config


@pytest.mark.filterwarnings("error")
def test_auto_bf16_a_fixed_scale_and_accumulation():
    read = rtx.RTXConfig.from_deepspeed
    auto = {"enabled": "auto"}
    config = read(
        {"fp16": auto | {"loss_scale": 128}, "bf16": auto, "gradient_accumulation_steps": "auto"}
    )
    amp = config.amp
    assert (amp.enable, amp.init_loss_scaling, amp.use_dynamic_loss_scaling) == (False, 128, False)
    assert not config.gradient_merge.enable
    assert read({"bf16": {"enabled": True}, "gradient_accumulation_steps": 4}) == rtx.RTXConfig(
        amp={"enable": True, "dtype": "bfloat16"}, gradient_merge={"enable": True, "k_steps": 4}
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both enabled"),
        ({"fp16": True}, "fp16=True"),
        ({"fp16": {"enabled": True, "initial_scale_power": "high"}}, "initial_scale_power"),
        ({"elasticity": ELASTICITY, "gradient_accumulation_steps": 2}, "beside elasticity"),
        ({"gradient_accumulation_steps": 0}, "k_steps=0"),
        (["fp16"], "a path or a mapping"),
    ],
)
def test_a_bad_file_is_refused(content, message):
    with pytest.raises(rtx.ConfigError, match=message):
        rtx.RTXConfig.from_deepspeed(content)


def test_a_deepspeed_config_is_recognised_wherever_a_config_is_taken(tmp_path, monkeypatch):
    content = {
        "fp16": {"enabled": True, "hysteresis": 1},
        "amp": {"enabled": False, "opt_level": "O1"},
        "elasticity": ELASTICITY,
    }
    (path := tmp_path / "ds.json").write_text(json.dumps(content))
    monkeypatch.setenv("LIGHTNING_RTX_CONFIG", str(path))
    expected = rtx.RTXConfig(
        elasticity=ELASTICITY | {"version": 0.2},
        amp={
            "enable": True,
            "init_loss_scaling": 2**16,
            "decr_every_n_nan_or_inf": 1,
            "decr_ratio": 0.5,
        },
    )
    for read in [
        lambda: rtx.RTXConfig.load(path),
        lambda: rtx.RTXStrategy(path).config,
        lambda: rtx.RTXStrategy(content).config,
        lambda: rtx.fabric.RTXStrategy().config,
    ]:
        with pytest.warns(UserWarning, match=r"not carried over: amp\.$"):
            assert read() == expected


def test_a_config_with_only_the_shared_sections_is_ours():
    config = rtx.RTXStrategy({"elasticity": ELASTICITY, "amp": {"enable": True}}).config
    assert (config.elasticity.version, config.amp.enable) == (None, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"ring": {}, "fp16": {"enabled": True}}, "'fp16' .* beside the section 'ring'"),
        ({"amp": {"enable": True}, "optimizer": {}}, "'optimizer' .* beside the section 'amp'"),
        ({"shardng": {"enable": True}}, "Did you mean 'sharding'"),
        ({"amp": {"enabled": True}}, "Did you mean 'amp.enable'"),
    ],
)
def test_a_mixed_file_and_a_typo_are_refused(tmp_path, content, message):
    (tmp_path / "bad.json").write_text(json.dumps(content))
    with pytest.raises(rtx.ConfigError, match=rf"bad\.json: .*{message}"):
        rtx.RTXStrategy(tmp_path / "bad.json")


def test_the_zero_stage_and_offload_are_carried_over_only_on_request():
    block = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    config = rtx.RTXConfig.from_deepspeed({"zero_optimization": block}, zero=True)
    assert (config.sharding.enable, config.sharding.stage, config.offload.enable) == (True, 2, True)
    with pytest.warns(UserWarning, match="zero_optimization"):
        assert rtx.RTXConfig.from_deepspeed({"zero_optimization": block}) == rtx.RTXConfig()
