"""`lightning-rtx plan --parameters` shows what each memory option needs, for training with Adam."""

import itertools
import json
import math
from dataclasses import asdict, dataclass
from typing import Any

import typer
from rich.console import Console
from rich.table import Table

from lightning_rtx._config import as_yaml
from lightning_rtx._errors import ConfigError

GIB = 2**30
RESERVED_GIB = 1
"""For the CUDA context, the ring's buffers and the buckets that are in flight."""
_WEIGHT_BYTES = {"o1": 4, "o2": 2}
_SHARDINGS = [(0, "none"), (1, "int8"), (1, "none"), (2, "int8"), (2, "none"), (3, "int8")]


_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
_TOKENS, _VOCABULARY = 2048, 32_000


@dataclass(frozen=True)
class Model:
    """A transformer of the usual shape, of which only the number of parameters is known."""

    parameters: float

    @staticmethod
    def of(text: str) -> "Model":
        factor = _SUFFIXES.get(text.strip()[-1:].upper())
        try:
            parameters = float(text.strip()[:-1]) * factor if factor else float(text)
        except ValueError:
            parameters = math.nan
        if not 1 <= parameters < math.inf:
            raise ConfigError(
                f"--parameters {text} must be positive and finite, as in 7e9, 13B or 350M."
            )
        return Model(parameters)

    def __str__(self) -> str:
        for suffix, factor in reversed(_SUFFIXES.items()):
            if self.parameters >= factor:
                return f"{self.parameters / factor:g}{suffix} parameters"
        return f"{self.parameters:g} parameters"

    @property
    def width(self) -> float:
        """A layer has 12 times its square of parameters, and there is one for each 128 of it."""
        return math.pow(self.parameters * 128 / 12, 1 / 3)

    @property
    def layers(self) -> float:
        return max(1, self.width / 128)

    @property
    def embedding_gib(self) -> float:
        return 2 * _VOCABULARY * self.width / GIB

    @property
    def activation_gib(self) -> float:
        """Each block's input in half, one block's own values, and the logits thrice in fp32."""
        for_a_token = 2 * self.width * self.layers + 68 * self.width + 12 * _VOCABULARY
        return _TOKENS * for_a_token / GIB

    def needs_recompute(self, card_gib: float, memory: float, level: str) -> bool:
        """Without it, every block keeps its values, and under o1 a half copy of its weights."""
        kept = _TOKENS * 34 * self.width * self.layers
        if level == "o1":
            kept += 2 * self.parameters
        return not self.fits(card_gib + kept / GIB, memory)

    def fits(self, card_gib: float, memory: float) -> bool:
        return card_gib + RESERVED_GIB + self.activation_gib <= memory

    def rule(self) -> str:
        return (
            f"A choice fits if it leaves {RESERVED_GIB} GiB for CUDA and for buffers, and "
            f"{self.activation_gib:.1f} GiB for activations: an estimate for {_TOKENS:,} tokens "
            "a micro-batch, with recompute."
        )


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


def show(model: Model, cards: int, memory: float, as_json: bool) -> None:
    parameters = model.parameters
    needs = {
        each: (parameters * each.on_card(cards) / GIB, parameters * each.on_host(cards) / GIB)
        for each in choices(cards)
    }
    fitting = [each for each, (card, _) in needs.items() if model.fits(card, memory)]
    fastest = fitting[0].config() if fitting else None
    if fastest and model.needs_recompute(needs[fitting[0]][0], memory, fitting[0].level):
        fastest["recompute"] = {"enable": True}
    if as_json:
        rows = [
            asdict(each) | {"card_gib": card, "host_gib": host, "fits": each in fitting}
            for each, (card, host) in needs.items()
        ]
        content = {"choices": rows, "fastest": fastest, "activation_gib": model.activation_gib}
        typer.echo(json.dumps(content, indent=2))
        return
    typer.echo(f"Training all of {model} with Adam, from the fastest choice:")
    table = Table("level", "stage", "param_compression", "offload", "card GiB", "host GiB", "fits")
    for each, (card, host) in needs.items():
        names = each.level, str(each.stage or ""), each.param_compression if each.stage else ""
        fits = "yes" if each in fitting else "no"
        offloads = "yes" if each.offload else ""
        table.add_row(*names, offloads, f"{card:.1f}", f"{host:.1f}", fits)
    Console().print(table)
    typer.echo(model.rule())
    if fastest is None:
        typer.echo("No choice fits. Use more cards, or train adapters: see plan --adapters.")
        return
    card, host = needs[fitting[0]]
    typer.echo(
        f"The fastest that fits leaves {memory - card - RESERVED_GIB:.1f} GiB on each card for "
        f"activations{f', and needs {host:.1f} GiB of host memory' if host else ''}:\n"
    )
    typer.echo(as_yaml(fastest))
