import json
import re

import pytest
from typer.testing import CliRunner

from lightning_rtx._cli import app

FLAGS = "--max-train-batch-size 10000 --micro-batch-sizes 8,12,16,17 --min-gpus 32 --max-gpus 1500"


def plan(arguments):
    return CliRunner().invoke(app, ["plan", *arguments.split()])


def test_the_table_has_a_row_for_each_world_size():
    output = plan(FLAGS + " --min-time 20").stdout
    rows = [tuple(map(int, row)) for row in re.findall(r"(\d+)\D+?(\d+)\D+?(\d+) +\S\n", output)]
    assert "Global batch 9792 fits 23 world sizes" in output
    assert "20 minutes" in output
    assert len(rows) == 23
    assert (64, 17, 9) in rows


def test_the_table_says_where_micro_batches_differ():
    output = plan("--global-batch-size 1000 --loader-batch-size 24 --world-size 8").stdout
    assert re.search(r"8\W+up to 21\W+6", output)


def test_json_from_flags_our_file_and_deepspeeds(tmp_path):
    block = {"enabled": True, "max_train_batch_size": 100, "micro_batch_sizes": [2, 4]}
    (tmp_path / "ours.yaml").write_text("elasticity: {global_batch_size: 24, max_gpus: 3}")
    (tmp_path / "ds.json").write_text(json.dumps({"elasticity": block, "steps_per_print": 1}))
    ours = json.loads(plan(f"{tmp_path}/ours.yaml --loader-batch-size 8 --json").stdout)
    assert [tuple(row.values()) for row in ours["plans"]] == [(1, 8, 3), (2, 6, 2), (3, 8, 1)]
    theirs = plan(f"--config {tmp_path}/ds.json --world-size 2 --json")
    assert json.loads(theirs.stdout)["global_batch_size"] == 96
    assert "steps_per_print" in theirs.stderr
    overridden = plan(f"{tmp_path}/ds.json --global-batch-size 8 --json")
    assert json.loads(overridden.stdout)["valid_world_sizes"] == [1, 2, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give exactly one"),
        ("missing.yaml", "missing.yaml: The file cannot be read"),
        (FLAGS + " --world-size 128", "cannot be split over 128"),
        ("--global-batch-size 8 --micro-batch-sizes two", "micro_batch_sizes"),
    ],
)
def test_an_error_is_one_line(arguments, message):
    result = plan(arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize("arguments", ["{}", "--deepspeed {}", ""])
def test_a_deepspeed_file_without_elasticity_gives_its_batch(tmp_path, monkeypatch, arguments):
    path = tmp_path / "ds.json"
    if not arguments:
        monkeypatch.setenv("LIGHTNING_RTX_CONFIG", str(path))

    def run(batch, micro, flags=""):
        content = {"train_batch_size": batch, "train_micro_batch_size_per_gpu": micro}
        path.write_text(json.dumps(content | {"zero_optimization": {}}))
        return plan(f"{arguments.format(path)} --json {flags}")

    def rows(result):
        return [tuple(row.values()) for row in json.loads(result.stdout)["plans"]]

    assert rows(result := run(16, 4)) == [(1, 4, 4), (2, 4, 2), (4, 4, 1)]
    assert result.stderr.endswith("carried over: zero_optimization.\n")
    assert (
        rows(run(3, "auto")) == rows(run(16, 4, "--global-batch-size 3")) == [(1, 3, 1), (3, 1, 1)]
    )
    assert "ds.json: The file has no elasticity block and no number" in run("auto", 4).stderr
