"""`lightning-rtx plan` shows how a global batch is split, or which memory options fit a card."""

import json
import math
import os
import re
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from lightning_rtx._cli import adapter_plan, memory_plan
from lightning_rtx._config import ElasticityConfig, RTXConfig, resolve_config
from lightning_rtx._config.deepspeed import BATCH_KEYS, is_deepspeed
from lightning_rtx._config.root import PATH_VARIABLE, opened
from lightning_rtx._data.planner import BatchPlan, Planner, micro_batch_text
from lightning_rtx._errors import ConfigError, plural

_OF_MEMORY = {"parameters", "cards", "memory", "adapters", "base_bits", "as_json"}


def plan(
    file: Annotated[Path | None, Argument(help="Our config or DeepSpeed's.")] = None,
    config: Annotated[Path | None, Option(help="The same as FILE.")] = None,
    deepspeed: Annotated[Path | None, Option(help="A file to read as DeepSpeed's.")] = None,
    global_batch_size: Annotated[int | None, Option(help="The batch to hold.")] = None,
    max_train_batch_size: Annotated[int | None, Option(help="Or a cap to search up to.")] = None,
    micro_batch_sizes: Annotated[list[str] | None, Option(help="Such as 8,12,16.")] = None,
    min_gpus: Annotated[int | None, Option(help="The smallest world size.")] = None,
    max_gpus: Annotated[int | None, Option(help="The largest world size.")] = None,
    num_gpus_per_node: Annotated[int | None, Option(help="Plan in whole nodes.")] = None,
    samples_per_item: Annotated[int | None, Option(help="For ready-made batches.")] = None,
    allow_uneven: Annotated[bool | None, Option(help="Let ranks take unequal shares.")] = None,
    prefer_larger_batch: Annotated[bool | None, Option(help="How to break a tie.")] = None,
    version: Annotated[float | None, Option(help="0.1 or 0.2, for DeepSpeed's answer.")] = None,
    min_time: Annotated[float | None, Option(help="Minutes, a hint for schedulers.")] = None,
    loader_batch_size: Annotated[
        int | None, Option(min=1, help="The most samples on a card, if no sizes are listed.")
    ] = None,
    world_size: Annotated[int | None, Option(min=1, help="Show only this one, or fail.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    parameters: Annotated[str | None, Option(help="Plan memory for so many, as 13B.")] = None,
    cards: Annotated[int | None, Option(min=1, help="The cards that share them.")] = None,
    memory: Annotated[float | None, Option(help="GiB on the smallest card.")] = None,
    adapters: Annotated[bool, Option("--adapters", help="The parameters are frozen.")] = False,
    base_bits: Annotated[int | None, Option(help="Of such a base: 16, 8 or 4.")] = None,
) -> None:
    """Show the micro batch and the accumulation for each world size. Flags override the file.

    With --parameters, --cards and --memory, show which memory options fit instead.
    """
    flags: dict[str, Any] = dict(locals())
    if adapters or (parameters, cards, memory, base_bits) != (None, None, None, None):
        given = {name for name, value in flags.items() if value not in (None, [])}
        if others := sorted(given - _OF_MEMORY):
            raise ConfigError(
                f"A plan of memory takes no {others[0]}. Plan the batch in a command of its own."
            )
        _plan_memory(parameters, cards, memory, adapters, base_bits, as_json)
        return
    if micro_batch_sizes:
        flags["micro_batch_sizes"] = re.findall(r"[^\s,\[\]]+", " ".join(micro_batch_sizes))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        planner = Planner.of(_section([file, config, deepspeed], flags))
    sizes = [world_size] if world_size else planner.valid_sizes()
    plans = [planner.plan(size, most=loader_batch_size) for size in sizes]
    for warning in caught:
        typer.echo(f"Warning: {warning.message}", err=True)
    (_print_json if as_json else _print_table)(plans, planner.config.min_time)


def _plan_memory(
    parameters: str | None,
    cards: int | None,
    memory: float | None,
    adapters: bool,
    base_bits: int | None,
    as_json: bool,
) -> None:
    if parameters is None or cards is None or memory is None:
        raise ConfigError(
            "A plan of memory needs --parameters, --cards and --memory together, as in "
            "`--parameters 7e9 --cards 2 --memory 24`."
        )
    model = memory_plan.Model.of(parameters)
    if not 0 < memory < math.inf:
        raise ConfigError(f"--memory {memory:g} must be positive and finite.")
    if adapters:
        adapter_plan.show(model, cards, memory, 16 if base_bits is None else base_bits, as_json)
    elif base_bits is not None:
        raise ConfigError("--base-bits describes a frozen base, so it needs --adapters.")
    else:
        memory_plan.show(model, cards, memory, as_json)


def _section(paths: list[Path | None], flags: dict[str, Any]) -> ElasticityConfig:
    """Read the elasticity settings from the one file, and override them with the flags."""
    given = [path for path in paths if path is not None]
    if len(given) > 1:
        raise ConfigError(f"Give one file, not {' and '.join(map(str, given))}.")
    has_batch = flags["global_batch_size"] is not None or flags["max_train_batch_size"] is not None
    if not (path := given[0] if given else os.environ.get(PATH_VARIABLE)):
        section = ElasticityConfig()
    else:
        with opened(path) as content:
            is_theirs = bool(flags["deepspeed"]) or is_deepspeed(content, RTXConfig.model_fields)
            if is_theirs and not has_batch and "elasticity" not in content:
                content["elasticity"] = _take_batch(content)
            section = (RTXConfig.from_deepspeed if is_theirs else resolve_config)(
                content
            ).elasticity
    if has_batch:
        section.global_batch_size = section.max_train_batch_size = None
    for name in ElasticityConfig.model_fields:
        if flags.get(name) is not None:
            setattr(section, name, flags[name])
    return section


def _take_batch(content: dict[str, Any]) -> dict[str, Any]:
    """Remove DeepSpeed's batch settings from `content`, and return them as an elasticity block."""
    batch, micro, _ = (content.pop(key, "auto") for key in BATCH_KEYS)
    if batch == "auto":
        raise ConfigError(
            "The file has no elasticity block and no number for train_batch_size. Add one, or "
            "give --global-batch-size."
        )
    micros = None if micro == "auto" else [micro]
    return {"global_batch_size": batch, "micro_batch_sizes": micros, "version": None}


def _print_json(plans: list[BatchPlan], min_time: float) -> None:
    names = "world_size", "micro_batch_size", "accumulation_steps"
    content = {
        "global_batch_size": plans[0].global_batch_size,
        "valid_world_sizes": plans[0].valid_world_sizes,
        "min_time": min_time,
        "plans": [{name: getattr(each, name) for name in names} for each in plans],
    }
    typer.echo(json.dumps(content, indent=2))


def _print_table(plans: list[BatchPlan], min_time: float) -> None:
    batch, count = plans[0].global_batch_size, len(plans[0].valid_world_sizes)
    typer.echo(f"Global batch {batch} fits {count} {plural('world size', count)}.")
    if min_time:
        typer.echo(f"min_time: a scheduler should leave the job alone for {min_time:g} minutes.")
    table = Table("world size", "micro batch", "accumulation")
    for each in plans:
        table.add_row(str(each.world_size), micro_batch_text(each), str(each.accumulation_steps))
    Console().print(table)
