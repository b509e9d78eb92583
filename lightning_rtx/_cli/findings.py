"""Turn what the doctor has seen into findings."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from lightning_rtx._cli.measure import BF16_HOOK
from lightning_rtx._comm.communicator import SHARED_MEMORY_REMEDIES
from lightning_rtx._data.balance import NOTABLE_GAIN, gain_of_shares

# An all-reduce alone must gain this much, since in training the codec also competes with backward.
WORTH_THE_RING = 1.15
_CONNECTION_MIB = 2 * 9.1875
"""NCCL's buffers from one card to another through the host, on its two channels."""
_P2P_FIX = "On GeForce cards, try NCCL_P2P_DISABLE=1."


class Finding(NamedTuple):
    """One thing that the doctor reports, with a stable `code` for scripts."""

    level: Literal["error", "warning", "note"]
    code: str
    text: str


def of_machines(machines: Sequence[Mapping[str, Any]]) -> list[Finding]:
    found = []
    for name in machines[0]["versions"]:
        versions = sorted({str(machine["versions"][name]) for machine in machines})
        if len(versions) > 1:
            level: Any = "error" if name == "lightning-rtx" else "warning"
            text = f"The machines run {name} {' and '.join(versions)}. Install one version on all."
            found.append(Finding(level, "mismatched-versions", text))
    cards = sorted(
        {f"{c['name']} ({c['memory_gib']:.0f} GiB)" for m in machines for c in m["cards"]}
    )
    if len(cards) > 1:
        text = (
            f"The cards differ: {', '.join(cards)}. Without elasticity.shares, every step waits "
            "for the slowest, and the micro batch must fit the smallest."
        )
        found.append(Finding("warning", "mismatched-cards", text))
    if not cards:
        found.append(
            Finding("note", "no-card", "torch sees no CUDA card, so the ranks use the CPU.")
        )
    if any(not allowed for m in machines for allowed in m["peer_to_peer"].values()):
        text = "Some cards lack peer-to-peer access, as is usual on GeForce. They use the host."
        found.append(Finding("note", "no-peer-to-peer", text))
    return found


def of_shared_memory(machines: Sequence[Mapping[str, Any]]) -> list[Finding]:
    """Compare each machine's /dev/shm with what NCCL takes for cards that go through the host."""
    found = []
    for machine in machines:
        cards, free = len(machine["cards"]), machine["shared_memory_mib"]
        # DDP connects each card to the next. `direct` connects every ordered pair.
        ddp, direct = (count * _CONNECTION_MIB for count in (cards, cards * (cards - 1)))
        if cards < 2 or free is None or free >= ddp + 2 * direct:
            continue
        text = (
            f"{machine['host']} has {free:,.0f} MiB free in /dev/shm. Without peer-to-peer access, "
            f"NCCL may need {ddp + direct:,.0f} MiB there for {cards} cards, and "
            f"{ddp + 2 * direct:,.0f} MiB with sharding. {SHARED_MEMORY_REMEDIES}"
        )
        found.append(Finding("warning" if free < ddp + direct else "note", "shared-memory", text))
    return found


def of_failure(stage: str, fault: str, has_hung: bool) -> Finding:
    if has_hung:
        text = (
            f"The link hangs: {fault}, while {stage}. {_P2P_FIX} Across machines, check the "
            "firewall, and name the interface in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."
        )
        return Finding("error", "hang", text)
    return Finding("error", "failure", f"While {stage}: {fault}")


def of_link(link: Mapping[str, Any]) -> list[Finding]:
    if damaged := link["damaged_ranks"]:
        ranks = ", ".join(map(str, damaged))
        text = f"A transfer arrived wrong, with no error, on rank {ranks}. Do not train. {_P2P_FIX}"
        return [Finding("error", "corruption", text)]
    found = []
    if "torch" in link["kernels"]:
        text = "The fast kernels do not load on some rank, so the codec is ten times slower."
        found.append(Finding("warning", "slow-kernels", text))
    int8, hook = speedups(link)
    if int8 < WORTH_THE_RING * max(hook, 1):
        text = (
            f"Compression would gain nothing on this link: int8 has {int8:.2f} times the speed of "
            f"the backend's all-reduce, and {int8 / hook:.2f} times that of torch's bf16 hook."
        )
        found.append(Finding("note", "no-gain", text))
    return found


def of_speeds(speeds: Sequence[float]) -> list[Finding]:
    if not speeds or (gain := gain_of_shares(speeds)) < NOTABLE_GAIN:
        return []
    text = (
        f"Rank {speeds.index(min(speeds))} computes at {min(speeds) / max(speeds):.0%} of the "
        "fastest rank's speed. With elasticity.shares='auto', forward and backward would be about "
        f"{gain:.1f} times as fast."
    )
    return [Finding("note", "unequal-speeds", text)]


LOSS_TOLERANCE = 0.03
CHECKS = {
    "loss_agrees": f"The held-out loss is within {LOSS_TOLERANCE:.0%} of DDP's",
    "replicas_identical": "All ranks hold the same weights and optimizer state",
    "overflow_skipped": "An overflow on one rank is skipped on all",
    "resume_exact": "A resumed run goes on bit for bit",
}


def of_training(training: Mapping[str, Any]) -> list[Finding]:
    return [
        Finding("error", "training", f"This check has failed: {CHECKS[name]}. Please report it.")
        for name, has_passed in training["checks"].items()
        if not has_passed
    ]


def speedups(link: Mapping[str, Any]) -> list[float]:
    return [link["all_reduce"][way]["speedup"] for way in ("int8", BF16_HOOK)]
