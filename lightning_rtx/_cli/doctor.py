"""`lightning-rtx doctor` examines the machines and their link."""

import importlib.metadata
import itertools
import json
import platform
import re
import shutil
import socket
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from lightning_rtx._cli import findings, measure, recommendation
from lightning_rtx._cli.bench import speed_table
from lightning_rtx._comm import Communicator, kernel_name

_PACKAGES = ("lightning-rtx", "torch", "lightning", "accelerate", "numba", "triton")
_MIB = {"gloo": 16, "nccl": 128}
"""About one of the largest buckets that each backend's runs send."""
_SHARED_MEMORY = Path("/dev/shm")
_TOKENS = {"cpu": 128, "cuda": 8192}
"""What a rank is taken to train on in a step."""


def report_on(setup: measure.Setup, timeout: float, train_seconds: float, *, as_json: bool) -> None:
    """With `train_seconds`, it also trains, and the report names no host, so it can be shared."""
    job = partial(_examine_and_train, seconds=train_seconds) if train_seconds else _examine
    shared_memory = _free_shared_memory()  # before NCCL takes its part
    outcome = measure.run(job, setup, timeout, shared_memory)
    result: tuple[Any, dict[str, Any]] = outcome.result or (None, {})
    machines, link = result
    machines = machines or [_machine(shared_memory)]
    training, fault = link.pop("training", None), outcome.fault
    if train_seconds:
        machines = [each | {"host": f"Machine {number}"} for number, each in enumerate(machines)]
        fault = fault and re.sub(r"(?<=ank )(\d+) on \S+?(?=[.,]?( |$))", r"\1", fault)
    found = findings.of_machines(machines) + (findings.of_training(training) if training else [])
    if setup.backend == "nccl":
        found += findings.of_shared_memory(machines)
    if fault:
        found.append(findings.of_failure(outcome.stage, fault, outcome.has_hung))
    else:
        found += findings.of_link(link) + findings.of_speeds(link.get("gigaflops", ()))
    is_sound = all(finding.level != "error" for finding in found)
    advice = recommendation.recommend(link, setup.ranks, setup.machines) if is_sound else None
    report = {
        "ok": is_sound,
        "world_size": setup.ranks,
        "device": setup.device,
        "backend": setup.backend,
        "machines": machines,
        "link": link or None,
        "training": training,
        "findings": [finding._asdict() for finding in found],
        "recommendation": advice,
    }
    if measure.is_main_process() or outcome.fault:
        typer.echo(json.dumps(report, indent=2)) if as_json else _print(report)
    measure.leave(int(not is_sound), outcome)


def _free_shared_memory() -> float | None:
    """Give the free MiB of the folder in which NCCL may keep its buffers, if there is one."""
    return shutil.disk_usage(_SHARED_MEMORY).free / 2**20 if _SHARED_MEMORY.is_dir() else None


def _machine(shared_memory: float | None) -> dict[str, Any]:
    versions: dict[str, Any] = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in _PACKAGES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = None
    indices = range(torch.cuda.device_count())
    cards = [torch.cuda.get_device_properties(index) for index in indices]
    return {
        "host": socket.gethostname(),
        "versions": versions,
        "shared_memory_mib": shared_memory,
        "cards": [
            {
                "name": c.name,
                "memory_gib": c.total_memory / 2**30,
                "capability": f"{c.major}.{c.minor}",
            }
            for c in cards
        ],
        "peer_to_peer": {
            f"{one}-{other}": torch.cuda.can_device_access_peer(one, other)
            for one, other in itertools.combinations(indices, 2)
        },
    }


def _examine(
    device: torch.device, say: measure.Say, shared_memory: float | None
) -> tuple[list[Any] | None, dict[str, Any]]:
    say("checking that a transfer arrives intact")
    if damaged := measure.damaged_ranks(device):
        return None, {"damaged_ranks": damaged}  # nothing more that travels can be trusted
    say("loading the kernels")
    size = dist.get_world_size()
    everyone: list[Any] = [None] * size
    dist.all_gather_object(everyone, (_machine(shared_memory), kernel_name(device)))
    say("timing each rank's arithmetic")
    speeds = Communicator.of(device=device).all_gather_object(measure.gigaflops(device))
    say("timing the latency")
    smallest = partial(Communicator.of().all_reduce, torch.zeros(1, device=device))
    latency = measure.seconds(smallest, device, 20)
    ways = measure.BF16_HOOK, *recommendation.CODECS
    results = measure.all_reduces(device, say, _MIB[dist.get_backend()], 3, ways)
    sent = results[measure.BACKEND]["gigabytes_per_second"] * 2 * (size - 1) / size
    link = {
        "damaged_ranks": [],
        "kernels": sorted({kernels for _, kernels in everyone}),
        "gigaflops": speeds,
        "tokens": _TOKENS[device.type],
        "latency_ms": latency * 1e3,
        "gigabits_per_second": 8 * sent,
        "all_reduce": results,
    }
    # Under torchrun, each rank of a machine has looked at its shared memory at another moment.
    machines = {repr(each | {"shared_memory_mib": None}): each for each, _ in everyone}
    return list(machines.values()), link


def _examine_and_train(
    device: torch.device, say: measure.Say, shared_memory: float | None, seconds: float
) -> tuple[list[Any] | None, dict[str, Any]]:
    from lightning_rtx._cli import training  # which imports Lightning

    machines, link = _examine(device, say, shared_memory)
    if not link["damaged_ranks"]:
        link["training"] = training.examine(device, say, seconds, min(link["gigaflops"]))
    return machines, link


def _print_training(training: dict[str, Any], device: str) -> None:
    """Print Markdown, which reads well in a terminal and in a report."""
    memory = "Peak MiB on a card" if device == "cuda" else "Peak MiB resident"
    table = Table("", "ms a step", "Times DDP's speed", memory, "Held-out loss", box=box.MARKDOWN)
    for name, run in training["runs"].items():
        cells = f"{run['step_ms']:.1f} {run['speedup']:.2f} {run['peak_mib']:.0f} {run['loss']:.4f}"
        table.add_row(name, *cells.split())
    typer.echo(f"{training['steps']} steps of {training['parameters'] / 1e6:.1f}M parameters:")
    Console(width=100, highlight=False).print(table)
    for name, has_passed in training["checks"].items():
        typer.echo(f"- {findings.CHECKS[name]}: {'yes' if has_passed else 'NO'}")


def _print(report: dict[str, Any]) -> None:
    for machine in report["machines"]:
        versions = (f"{name} {version}" for name, version in machine["versions"].items() if version)
        typer.echo(f"{machine['host']}: {', '.join(versions)}")
        for index, card in enumerate(machine["cards"]):
            typer.echo(f"  card {index}: {card['name']}, {card['memory_gib']:.0f} GiB")
        for pair, allowed in machine["peer_to_peer"].items():
            typer.echo(f"  peer-to-peer {pair}: {'yes' if allowed else 'no'}")
        if machine["shared_memory_mib"] is not None:
            typer.echo(f"  shared memory: {machine['shared_memory_mib']:,.0f} MiB free")
    link = report["link"]
    if link and not link["damaged_ranks"]:
        speeds = link["gigaflops"]
        for rank, speed in enumerate(speeds):
            typer.echo(f"Rank {rank}: {speed:,.0f} GFLOP/s, {speed / max(speeds):.0%} of the best")
        typer.echo(
            f"Link: {report['world_size']} ranks over {report['backend']}, transfers intact, "
            f"{link['gigabits_per_second']:.2f} Gbit/s, latency {link['latency_ms']:.2f} ms"
        )
        Console().print(speed_table(link["all_reduce"], report["backend"]))
    if report["training"]:
        _print_training(report["training"], report["device"])
    for finding in report["findings"]:
        typer.echo(f"{finding['level'].capitalize()}: {finding['text']}")
    if advice := report["recommendation"]:
        typer.echo(f"{advice['reason']} Put this into a config file:\n\n{advice['yaml']}")
        typer.echo(f"Or, in code: {advice['code']}")
    else:
        typer.echo("The doctor has found an error, and recommends no config until that is mended.")
