import json
import logging
import re
import socket
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import yaml
from typer.testing import CliRunner

import lightning_rtx as rtx
from lightning_rtx._cli import app, doctor, findings, measure, training
from lightning_rtx._cli.recommendation import recommend
from tests.package.scripts import torchrun

ON_CPU = ["--device", "cpu"]


def invoke(*arguments):
    return CliRunner().invoke(app, list(arguments))


@pytest.mark.slow
def test_bench_times_each_codec_beside_the_backend():
    result = invoke("bench", *ON_CPU, "--ranks", "3", "--size-mb", "1", "--repeats", "1", "--json")
    report = json.loads(result.stdout)
    errors = {name: found["relative_error"] for name, found in report["results"].items()}
    assert (result.exit_code, report["world_size"], report["backend"]) == (0, 3, "gloo")
    assert sorted(errors, key=errors.get) == [
        "backend",
        "none",
        "fp16",
        "bf16",
        "int8",
        "int4",
        "int2",
    ]
    assert "starting 3 ranks" in result.stderr
    assert "ring, int4" in invoke("bench", *ON_CPU, "--size-mb", "1", "--repeats", "1").stdout


@pytest.mark.slow
def test_doctor_runs_under_torchrun_and_speaks_once(tmp_path):
    output = torchrun("-m", "lightning_rtx", "doctor", *ON_CPU, folder=tmp_path)
    assert output.count("2 ranks over gloo, transfers intact") == 1
    assert output.count("RTXStrategy({'ring':") == output.count("... timing the latency") == 1
    assert output.count("│ torch's bf16 hook") == 1
    assert output.count("GFLOP/s") == 2


def test_a_slower_rank_is_a_finding():
    assert not findings.of_speeds([100, 95])
    (found,) = findings.of_speeds([300, 100])
    assert "Rank 1 computes at 33%" in found.text
    assert "about 2.0 times" in found.text


def hang(device, say, _):
    say("waiting")
    time.sleep(1000)


def lose_the_data(device, say, shared_memory):
    with mock.patch.object(dist, "batch_isend_irecv", return_value=[]):
        return doctor._examine(device, say, shared_memory)


def fail(device, say, _):
    raise OSError("no route")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "code", "text"),
    [
        (hang, "hang", "while waiting"),
        (lose_the_data, "corruption", "on rank 0, 1"),
        (fail, "failure", "OSError: no route"),
    ],
)
def test_a_bad_link_is_a_finding(monkeypatch, job, code, text):
    invoke("bench", *ON_CPU, "--size-mb", "0.01", "--repeats", "1")  # so that ranks start at once
    monkeypatch.setattr(doctor, "_examine", job)
    result = invoke("doctor", *ON_CPU, "--timeout", "4" if job is hang else "60", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["recommendation"]) == (1, False, None)
    assert report["findings"][-1]["code"] == code
    assert text in report["findings"][-1]["text"]
    assert report["machines"][0]["versions"]["torch"]


def test_mismatched_cards_and_versions_are_findings():
    def machine(version, *names):
        cards = [{"name": name, "memory_gib": 24} for name in names]
        return {"versions": {"torch": version}, "cards": cards, "peer_to_peer": {"0-1": False}}

    def codes(*machines):
        return [finding.code for finding in findings.of_machines(machines)]

    assert codes(machine("2.11", "4090", "4090")) == ["no-peer-to-peer"]
    assert codes(machine("2.11", "4090"), machine("2.13", "3090"))[:2] == [
        "mismatched-versions",
        "mismatched-cards",
    ]


@pytest.mark.parametrize(
    ("speedups", "ring", "said", "codes"),
    [
        ((0.9, 1, 1), {"enable": False}, "plain DDP", ["no-gain"]),
        ((1.8, 1.9, 1.9), {"enable": False}, "ddp_comm_hook=bf16_compress_hook", ["no-gain"]),
        ((3.7, 3.9, 1.9), {"compression": "auto"}, "1.9 times that of torch's bf16 hook", []),
        ((3.7, 7, 1.9), {"compression": "auto"}, "Use the default", []),
    ],
)
def test_the_advice_follows_the_measurement(speedups, ring, said, codes):
    link = link_of(200, *speedups) | {"damaged_ranks": [], "kernels": ["Numba"]}
    advice = recommend(link, 2, 1)
    assert advice["config"]["ring"] == ring
    assert said in advice["reason"] + advice["code"]
    assert "int4" not in advice["reason"]
    assert [finding.code for finding in findings.of_link(link)] == codes


def link_of(gigabits, int8=3.7, int4=7, hook=1.9):
    """Cards that compute a billion parameters' step in 0.66 s."""
    speedups = {"int8": int8, "int4": int4, "int2": 2 * int4, measure.BF16_HOOK: hook}
    timed = {
        w: {"speedup": x, "gigabytes_per_second": gigabits / 8 * x} for w, x in speedups.items()
    }
    speeds = {"gigaflops": [150_000] * 2, "tokens": 8192}
    return {"all_reduce": timed, "gigabits_per_second": gigabits, **speeds}


@pytest.mark.parametrize(
    ("gigabits", "ranks", "machines", "compression", "has_local_steps", "said"),
    [
        (100, 2, 1, "auto", False, "the default"),
        (10, 2, 2, "int4", False, "On 2 workers, int4"),
        (5, 4, 2, "int2", False, "On 8 workers, int2"),
        (1, 8, 2, "int4", True, "On 2 workers, local steps raised a small model's loss by 2.5%"),
        (1, 8, 8, "int2", False, "On 8 workers, int2"),
        (0.1, 8, 8, "int4", True, "by 11%"),
    ],
)
def test_a_coarser_exchange_is_advised_only_where_it_pays_for_its_loss(
    gigabits, ranks, machines, compression, has_local_steps, said
):
    advice = recommend(link_of(gigabits), ranks, machines)
    config = rtx.RTXConfig(**advice["config"])
    assert (config.ring.compression, config.local_steps.enable) == (compression, has_local_steps)
    assert said in advice["reason"]
    assert yaml.safe_load(advice["yaml"]) == advice["config"]


@pytest.mark.parametrize("command", ["bench", "doctor"])
def test_a_bad_device_is_refused(command):
    result = invoke(command, "--device", "cpu", "--backend", "nccl")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "is not allowed" in result.stderr


@pytest.mark.slow
def test_doctor_trains_and_prints_a_table_without_host_names(tmp_path):
    arguments = "-m", "lightning_rtx", "doctor", *ON_CPU, "--train", "--seconds", "1"
    output = torchrun(*arguments, folder=tmp_path)
    report = output[output.index("Machine 0: python") :]
    assert report.count(": yes") == len(findings.CHECKS)
    assert re.findall(r"^\| (\S.*?) +\| +\d", report, re.M) == [
        "DDP",
        "DDP, bf16 hook",
        "lightning-rtx",
    ]
    assert output.count("... training under lightning-rtx, at step 0 of 20") == 1
    assert socket.gethostname() not in report.split()
    assert not list(tmp_path.iterdir())


def zero_the_mean(self, bucket):
    (future := torch.futures.Future()).set_result(bucket.buffer().zero_())
    return future


def keep_the_own(self, bucket):
    (future := torch.futures.Future()).set_result(bucket.buffer())
    return future


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:The ranks' gradients differ")
@pytest.mark.parametrize(
    ("target", "fault", "failed"),
    [
        (
            "lightning_rtx._comm.hook.BucketReducer.reduce",
            zero_the_mean,
            {"loss_agrees", "overflow_skipped"},
        ),
        (
            "lightning_rtx._comm.hook.BucketReducer.reduce",
            keep_the_own,
            {"replicas_identical", "resume_exact"},
        ),
        ("lightning.fabric.Fabric.load", None, {"resume_exact"}),
    ],
)
def test_each_check_of_the_training_can_fail(target, fault, failed):
    with (
        mock.patch(target, fault or mock.DEFAULT),
        mock.patch("lightning_rtx._session.replicas.ReplicaCheck.compare"),
        mock.patch.object(training, "_SMALL", training._Size(1, 32, 8, 64)),
        mock.patch.object(logging.Logger, "setLevel"),
    ):
        report = training.examine(torch.device("cpu"), print, 0, 100)
    assert {name for name, has_passed in report["checks"].items() if not has_passed} == failed
    assert [finding.level for finding in findings.of_training(report)] == ["error"] * len(failed)


def machine(cards, shared_memory):
    return {"host": "box", "cards": [{}] * cards, "shared_memory_mib": shared_memory}


@pytest.mark.parametrize(
    ("cards", "free", "level"),
    [(8, 1024, "warning"), (2, 64, "warning"), (8, 2048, "note"), (8, 4096, None), (1, 0, None)],
)
def test_too_little_shared_memory_for_the_cards_is_a_finding(cards, free, level):
    found = findings.of_shared_memory([machine(cards, free), machine(8, None)])
    assert [each.level for each in found] == ([level] if level else [])
    for each in found:
        assert ("1,176 MiB there for 8 cards" in each.text) == (cards == 8)
        assert re.search("shm-size.*NCCL_CUMEM_HOST_ENABLE=0.*ring.algorithm: ring", each.text)
