"""`lightning-rtx plan --adapters` shows where a frozen base can lie while adapters are trained."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import typer
from rich.console import Console
from rich.table import Table

from lightning_rtx._cli.memory_plan import GIB, RESERVED_GIB, Model
from lightning_rtx._config import as_yaml
from lightning_rtx._errors import ConfigError

_BYTES = {16: 2.0, 8: 1.0, 4: 0.5625}
"""For each value. Four bits come with an fp32 scale for every 64 values."""
_ADAPTER_SHARE, _ADAPTER_BYTES = 0.003, 16
"""As LoRA of rank 16 on all linear layers, in fp32 with its gradients and Adam's state."""
_FLOPS, _UPLOAD_RATE = 110e12, 12e9
_IN_FORWARD, _IN_A_PASS = 2, 3
"""FLOPs for each token and uploaded value. Backward has twice as many, with recompute."""


@dataclass(frozen=True)
class Choice:
    """One place for the base. Sizes are in GiB, and the host's is that of a whole machine."""

    base: str
    card_gib: float
    host_gib: float
    config: dict[str, Any]


def choices(model: Model, cards: int, bits: int) -> list[Choice]:
    """List them from the fastest. Uploads can hide behind compute, and need no other rank."""
    base = model.parameters * _BYTES[bits] / GIB
    adapters = model.parameters * _ADAPTER_SHARE * _ADAPTER_BYTES / GIB
    visiting = min(base, 2 * base / model.layers + model.embedding_gib)
    found = [
        Choice("on each card", base + adapters, 0, {}),
        Choice("in host memory", visiting + adapters, base, {"offload": {"frozen": True}}),
    ]
    if cards > 1:
        sharding = {"enable": True, "stage": 3, "degree": cards, "enable_overlap": True}
        on_card = base / cards + visiting + adapters
        found.append(Choice("cut among the cards", on_card, 0, {"sharding": sharding}))
    return found


def hiding_tokens(bits: int, flops_an_upload: int) -> int:
    """Return the tokens whose compute takes as long as the upload of the values that they use."""
    return int(round(_BYTES[bits] / _UPLOAD_RATE * _FLOPS / flops_an_upload, -2))


def show(model: Model, cards: int, memory: float, bits: int, as_json: bool) -> None:
    if bits not in _BYTES:
        raise ConfigError(f"--base-bits {bits} is not allowed: give 16, 8 or 4.")
    found = choices(model, cards, bits)
    fitting = [each for each in found if model.fits(each.card_gib, memory)]
    fastest = fitting[0].config | {"recompute": {"enable": True}} if fitting else None
    if as_json:
        rows = [asdict(each) | {"fits": each in fitting} for each in found]
        content = {"choices": rows, "fastest": fastest, "activation_gib": model.activation_gib}
        typer.echo(
            json.dumps(
                content | {"tokens_to_hide_uploads": hiding_tokens(bits, _IN_A_PASS)}, indent=2
            )
        )
        return
    typer.echo(f"Adapters on a frozen base of {model} in {bits} bits, from the fastest choice:")
    table = Table("the base lies", "card GiB", "host GiB", "fits")
    for each in found:
        fits = "yes" if each in fitting else "no"
        table.add_row(each.base, f"{each.card_gib:.1f}", f"{each.host_gib:.1f}", fits)
    Console().print(table)
    typer.echo(f"The adapters are taken for {_ADAPTER_SHARE:.1%} of the base. {model.rule()}")
    if fastest is None:
        typer.echo("No choice fits. Use cards with more memory, or a smaller base.")
        return
    _explain(fitting[0], cards, memory, bits)
    typer.echo("Leave recompute out if the script turns gradient checkpointing on by itself.\n")
    typer.echo(as_yaml(fastest))


def _explain(choice: Choice, cards: int, memory: float, bits: int) -> None:
    left = memory - choice.card_gib - RESERVED_GIB
    typer.echo(f"With the base {choice.base}, each card has {left:.1f} GiB for activations.")
    if not choice.host_gib:
        return
    typer.echo(
        f"The machine needs {choice.host_gib:.1f} GiB of host memory. A script that loads the base "
        f"onto the CPU by itself may need {cards} time(s) that until the model is set up."
    )
    typer.echo(
        f"From about {hiding_tokens(bits, _IN_A_PASS):,} tokens a micro-batch, the compute is as "
        f"long as the uploads. From {hiding_tokens(bits, _IN_FORWARD):,} they hide wholly, in "
        f"forward too. That is an estimate, for {_FLOPS / 1e12:g} TFLOP/s and a slot of "
        f"{_UPLOAD_RATE / 1e9:g} GB/s."
    )
