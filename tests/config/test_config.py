import json
from types import MappingProxyType

import pytest

import lightning_rtx as rtx
from tests.config import reference


def test_the_ring_defaults():
    assert rtx.RTXConfig().to_dict()["ring"] == {
        "enable": True,
        "compression": "auto",
        "algorithm": "auto",
        "overlap": True,
        "buffer_size": None,
        "streams": 2,
        "error_feedback": None,
        "timeout": 1800,
        "bucket_mb": None,
    }


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("compression", "int3"),
        ("streams", 0),
        ("streams", 1.5),
        ("streams", True),
        ("buffer_size", -1),
        ("timeout", float("nan")),
        ("timeout", "1,5"),
        ("overlap", "maybe"),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(field, value):
    with pytest.raises(rtx.ConfigError, match=rf"ring\.{field}={value!r} is not allowed"):
        rtx.RTXConfig(ring={field: value})
    config = rtx.RTXConfig()
    with pytest.raises(ValueError, match=rf"ring\.{field}"):
        setattr(config.ring, field, value)
    assert config == rtx.RTXConfig()


def test_an_unknown_key_suggests_the_nearest():
    with pytest.raises(rtx.ConfigError, match=r"Did you mean 'ring\.streams'"):
        rtx.RTXConfig(ring={"stream": 2})
    with pytest.raises(rtx.ConfigError, match="Did you mean 'ring'"):
        rtx.RTXConfig().rings = {}


@pytest.mark.parametrize("name", ["rtx.yaml", "rtx.json"])
def test_a_saved_config_loads_equal(tmp_path, name):
    config = rtx.RTXConfig(ring={"compression": "none", "buffer_size": 512, "timeout": 1e-2})
    config.save(tmp_path / name)
    assert rtx.RTXConfig.load(tmp_path / name) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "# mine\r\nring:\r\n  compression: NONE\r\n  buffer_size: 1e4\r\n",
        json.dumps({"ring": {"compression": "none", "buffer_size": "10000"}}, indent="\t"),
    ],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "rtx").write_bytes(text.encode(encoding))
    ring = rtx.RTXConfig.load(tmp_path / "rtx").ring
    assert (ring.compression, ring.buffer_size) == ("none", 10_000)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ring:\n  streams: 1\n  streams: 2", "'streams' appears twice"),
        ('{"ring": {}, "ring": {}}', "'ring' appears twice"),
        ("- ring", "holds a list"),
        ("ring: [", "not valid YAML"),
        ("ring: !!python/object/apply:print [1]", "not valid YAML"),
        pytest.param("#" * 2**21, "over 1 MB", id="large"),
        pytest.param(BOMB, "aliases expand", id="aliases"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(rtx.ConfigError, match=rf"bad\.yaml: .*{message}"):
        rtx.RTXConfig.load(tmp_path / "bad.yaml")


def test_every_source_of_a_config(tmp_path, monkeypatch):
    path = tmp_path / "rtx.yaml"
    path.write_text("ring: {streams: 3}")
    monkeypatch.setenv("LIGHTNING_RTX_CONFIG", str(path))
    mapping = MappingProxyType({"ring": MappingProxyType({"streams": 3})})
    for source in [None, path, str(path), mapping, rtx.RTXConfig(**mapping)]:
        assert rtx.RTXStrategy(source).config.ring.streams == 3
    assert rtx.RTXStrategy({}).config.ring.streams == 2
    with pytest.raises(rtx.ConfigError, match="cannot be read"):
        rtx.RTXStrategy(tmp_path / "missing.yaml")


def test_the_reference_page_shows_todays_fields():
    assert reference.PAGE.read_text() == reference.page(), "run `make docs`"


@pytest.mark.parametrize(
    ("section", "field", "value"),
    [
        ("ring", "streams", 65),
        ("ring", "bucket_mb", 1e15),
        ("local_steps", "every", 10_001),
        ("elasticity", "micro_batch_sizes", list(range(1, 1002))),
        ("elasticity", "max_gpus", 10**8),
        ("tuning", "profile_end_step", 10**7),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_setting_past_its_limit_is_refused(section, field, value):
    with pytest.raises(rtx.ConfigError, match=rf"{section}\.{field}=.{{1,80}} is not allowed"):
        rtx.RTXConfig(**{section: {field: value}})


def test_a_huge_integer_is_refused_in_every_field_and_in_a_file(tmp_path):
    for section, fields in rtx.RTXConfig():
        for field in type(fields).model_fields:
            with pytest.raises(rtx.ConfigError, match=field):
                rtx.RTXConfig(**{section: {field: 10**5000}})
    for text in ['{"ring": {"streams": %s}}', "ring: {streams: %s}"]:
        (path := tmp_path / "rtx.yaml").write_text(text % ("9" * 5000))
        with pytest.raises(rtx.ConfigError, match=r"rtx\.yaml"):
            rtx.RTXConfig.load(path)
