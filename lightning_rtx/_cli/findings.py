"""Turn what the doctor has seen into findings and a recommended config."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

# An all-reduce alone must gain this much, since in training the codec also competes with backward.
_WORTH_THE_RING = 1.15
_WORTH_INT4 = 1.5
_SLOW_GBIT = 2.0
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
            f"The cards differ: {', '.join(cards)}. Every step waits for the slowest, and the "
            "micro batch must fit the smallest."
        )
        found.append(Finding("warning", "mismatched-cards", text))
    if not cards:
        found.append(Finding("note", "no-card", "torch sees no CUDA card, so this ran on the CPU."))
    if any(not allowed for m in machines for allowed in m["peer_to_peer"].values()):
        text = "Some cards lack peer-to-peer access, as is usual on GeForce. They use the host."
        found.append(Finding("note", "no-peer-to-peer", text))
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
    if "torch" in link["kernels"]:
        text = "The fast kernels do not load on some rank, so the codec is ten times slower."
        return [Finding("warning", "slow-kernels", text)]
    return []


def recommend(link: Mapping[str, Any]) -> dict[str, Any]:
    int8, int4 = (link["all_reduce"][codec]["speedup"] for codec in ("int8", "int4"))
    if int8 < _WORTH_THE_RING:
        reason = (
            f"Use plain DDP's all-reduce: on this link int8 has only {int8:.2f} times its speed. "
            "This config keeps the guarded steps and elasticity."
        )
        return {"config": {"ring": {"enable": False}}, "reason": reason}
    reason = f"Use the default, int8: its all-reduce has {int8:.1f} times the backend's speed."
    if int4 >= _WORTH_INT4 * int8 and link["gigabits_per_second"] < _SLOW_GBIT:
        reason += (
            f" If rtx/comm_wait_ms stays a large part of a step, try int4 with error_feedback, "
            f"which has {int4:.1f} times."
        )
    return {"config": {"ring": {"compression": "int8"}}, "reason": reason}
