"""Choose a config by the link that the doctor has timed, and by the loss that each codec costs."""

from collections.abc import Mapping
from typing import Any

from lightning_rtx._cli.findings import WORTH_THE_RING, speedups
from lightning_rtx._config import as_yaml
from lightning_rtx._config.costs import LOCAL_STEPS, loss_text

CODECS = ("int8", "int4", "int2")
_UTILISATION = 0.5
"""The share of its speed at large products that a rank reaches in training."""
_BACKWARD = 2 / 3
"""The share of a step's computation that can hide an exchange."""
_WORTH_COARSER = 1.1
_WORTH_LOCAL_STEPS = {2: 1.5, 4: 3, 8: 5}
"""By the workers, the speed-up that pays for the longer run in which they reach the same loss."""
_BARE_DDP = "Under lightning-rtx run, a script that makes its own DDP can use only int4."


def recommend(link: Mapping[str, Any], ranks: int, machines: int) -> dict[str, Any]:
    """Choose among DDP, torch's bf16 hook, the codecs and local steps. Exactness wins a tie."""
    int8, hook = speedups(link)
    kept = "This keeps the guarded steps and elasticity."
    if hook >= WORTH_THE_RING and int8 < WORTH_THE_RING * hook:
        reason = (
            f"Use torch's bf16 hook, which has {hook:.1f} times the backend's speed and which only "
            f"code can set. {kept}"
        )
        return _advice({"enable": False}, reason, ", ddp_comm_hook=bf16_compress_hook")
    if int8 < WORTH_THE_RING:
        reason = f"Use plain DDP's all-reduce: int8 has only {int8:.2f} times its speed. {kept}"
        return _advice({"enable": False}, reason)
    steps = {codec: _step_time(link, codec) for codec in CODECS}
    codec = next(each for each in CODECS if steps[each] <= _WORTH_COARSER * min(steps.values()))
    if codec == "int8":
        reason = (
            f"Use the default, int8: its all-reduce has {int8:.1f} times the speed of the "
            f"backend's, and {int8 / hook:.1f} times that of torch's bf16 hook."
        )
        return _advice({"compression": "auto"}, reason)
    workers = machines if machines > 1 else ranks
    usual = (
        f"At {link['gigabits_per_second']:.2g} Gbit/s, a step of {link['tokens']:,} tokens a rank"
    )
    worth = next((x for most, x in _WORTH_LOCAL_STEPS.items() if workers <= most), float("inf"))
    if steps[codec] > worth:
        reason = (
            f"Use local steps. {usual} would take {steps[codec]:.1f} times as long as its "
            f"computation even with {codec}. They are another algorithm, which needs a long run. "
            f"{loss_text(LOCAL_STEPS, workers)} {loss_text(codec, ranks)} {_BARE_DDP}"
        )
        return _advice({"compression": "int4"}, reason, local_steps={"enable": True})
    reason = (
        f"Use {codec}. {usual} would be {steps['int8'] / steps[codec]:.1f} times as fast as with "
        f"the default, int8. {loss_text(codec, ranks)}"
    )
    return _advice({"compression": codec}, f"{reason} {_BARE_DDP}" if codec == "int2" else reason)


def _step_time(link: Mapping[str, Any], codec: str) -> float:
    """Estimate a usual step's time, as a multiple of its computation's.

    For each parameter, the exchange averages 4 bytes, and the step takes 6 operations a token.
    """
    sending = 4 / link["all_reduce"][codec]["gigabytes_per_second"]
    computing = 6 * link["tokens"] / (_UTILISATION * min(link["gigaflops"]))
    return 1 + max(sending / computing - _BACKWARD, 0)


def _advice(
    ring: dict[str, Any], reason: str, keywords: str = "", **sections: Any
) -> dict[str, Any]:
    config = {"ring": ring, **sections}
    code = f"RTXStrategy({config}{keywords})"
    return {"config": config, "reason": reason, "yaml": as_yaml(config), "code": code}
