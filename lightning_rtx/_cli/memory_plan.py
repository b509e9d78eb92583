"""`lightning-rtx plan --parameters` shows what each memory option needs, for training with Adam."""

import itertools
import json
from dataclasses import asdict, dataclass
from typing import Any

import typer
import yaml
from rich.console import Console
from rich.table import Table

from lightning_rtx._errors import ConfigError

GIB = 2**30
_RESERVED_GIB = 1
"""For the CUDA context, the ring's buffers and the buckets that are in flight."""
_WEIGHT_BYTES = {"o1": 4, "o2": 2}
_SHARDINGS = [(0, "none"), (1, "int8"), (1, "none"), (2, "int8"), (2, "none"), (3, "int8")]


@dataclass(frozen=True)
class Choice:
    """One combination of the memory options. Sizes are in bytes for each parameter."""

    level: str
    stage: int
    param_compression: str
    offload: bool

    def on_card(self, cards: int) -> float:
        size = _WEIGHT_BYTES[self.level]
        weights, gradients = (size / (cards if self.stage >= least else 1) for least in (3, 2))
        return weights + gradients + (0 if self.offload else self._for_the_step(cards))

    def on_host(self, cards: int) -> float:
        """Count all ranks together, since the cards of one machine share its memory."""
        return cards * self._for_the_step(cards) if self.offload else 0

    def _for_the_step(self, cards: int) -> float:
        """Count a rank's two moments, its masters, and its copy of the weights as last sent."""
        has_differences = self.stage in (1, 2) and self.param_compression != "none"
        masters = 4 if self.level == "o2" or has_differences else 0
        last_sent = _WEIGHT_BYTES[self.level] if has_differences else 0
        return (8 + masters + last_sent) / (cards if self.stage else 1)

    @property
    def on_link(self) -> int:
        """About what a rank sends in a step of one micro-batch, with int8 gradients."""
        weight = 1 if self.param_compression == "int8" else _WEIGHT_BYTES[self.level]
        return [2, 2 + weight, 1 + weight, 1 + 2 * weight][self.stage]

    def config(self) -> dict[str, Any]:
        sections: dict[str, Any] = {"amp": {"enable": True, "dtype": "bf16", "level": self.level}}
        if self.stage:
            fields = {"stage": self.stage, "param_compression": self.param_compression}
            sections["sharding"] = {"enable": True, **fields, "enable_overlap": True}
        return sections | ({"offload": {"enable": True}} if self.offload else {})


def choices(cards: int) -> list[Choice]:
    """List them from the fastest. A step on the host is taken to cost more than any transfer."""
    combinations = itertools.product(_WEIGHT_BYTES, _SHARDINGS[: None if cards > 1 else 1], (0, 1))
    found = [Choice(level, *sharding, bool(offload)) for level, sharding, offload in combinations]
    return sorted(found, key=lambda each: (each.offload, each.on_link, each.stage))


def show(parameters: float | None, cards: int | None, memory: float | None, as_json: bool) -> None:
    if parameters is None or cards is None or memory is None:
        raise ConfigError(
            "A plan of memory needs --parameters, --cards and --memory together, as in "
            "`--parameters 7e9 --cards 2 --memory 24`."
        )
    if not (1 <= parameters < float("inf") and 0 < memory < float("inf")):
        raise ConfigError(
            f"--parameters {parameters:g} and --memory {memory:g} must be positive and finite."
        )
    needs = {
        each: (parameters * each.on_card(cards) / GIB, parameters * each.on_host(cards) / GIB)
        for each in choices(cards)
    }
    fitting = [each for each, (card, _) in needs.items() if card + _RESERVED_GIB <= memory]
    if as_json:
        rows = [
            asdict(each) | {"card_gib": card, "host_gib": host, "fits": each in fitting}
            for each, (card, host) in needs.items()
        ]
        fastest = fitting[0].config() if fitting else None
        typer.echo(json.dumps({"choices": rows, "fastest": fastest}, indent=2))
        return
    typer.echo(f"Training all {parameters:g} parameters with Adam, from the fastest choice:")
    table = Table("level", "stage", "param_compression", "offload", "card GiB", "host GiB", "fits")
    for each, (card, host) in needs.items():
        names = each.level, str(each.stage or ""), each.param_compression if each.stage else ""
        fits = "yes" if each in fitting else "no"
        offloads = "yes" if each.offload else ""
        table.add_row(*names, offloads, f"{card:.1f}", f"{host:.1f}", fits)
    Console().print(table)
    typer.echo(
        "Activations are not counted, nor the half copies of weights that o1 saves with them. A "
        f"choice fits if it leaves {_RESERVED_GIB} GiB for CUDA and for buffers."
    )
    if not fitting:
        typer.echo("No choice fits. Use more cards, or train fewer parameters, as LoRA does.")
        return
    card, host = needs[fitting[0]]
    typer.echo(
        f"The fastest that fits leaves {memory - card - _RESERVED_GIB:.1f} GiB on each card for "
        f"activations{f', and needs {host:.1f} GiB of host memory' if host else ''}:\n"
    )
    typer.echo(
        yaml.safe_dump(fitting[0].config(), default_flow_style=None, sort_keys=False, width=100)
    )
