"""Show a report as one HTML page, which needs no other file and runs no script."""

import html
import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lightning_rtx._report.text import NAMES

_COLOURS = "#4c78a8", "#f2a93b", "#d1495b", "#8e6bbf", "#3fa796"
_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>lightning-rtx report: {model}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em }}
pre {{ white-space: pre-wrap; background: #f4f4f4; padding: 1em; font-size: 14px }}
svg {{ width: 100%; height: auto }}
</style>
</head>
<body>
<h1>{model}</h1>
<p><strong>{verdict}</strong></p>
<pre>{lines}</pre>
{charts}
</body>
</html>
"""


def page(data: Mapping[str, Any], lines: Sequence[str]) -> str:
    """`data` is that of the JSON file."""
    with matplotlib.style.context("default"):  # the user's own style may need LaTeX
        charts = _charts(data["history"], data["device"]) if data["history"] else ""
    texts = {"model": data["model"], "verdict": data["verdict_text"], "lines": "\n".join(lines)}
    return _PAGE.format(charts=charts, **{key: html.escape(text) for key, text in texts.items()})


def _charts(history: Sequence[Mapping[str, Any]], device: str) -> str:
    ranks, steps = len(history[0]["split_ms"]), [period["last_step"] for period in history]
    rows: Any = [*([f"rank {rank}"] * 3 for rank in range(ranks)), ["scale", "skips", "memory"]]
    figure = Figure(figsize=(11, 1.8 * ranks + 2.8), layout="constrained")
    panels = figure.subplot_mosaic(rows)
    totals = sorted(sum(period["split_ms"][0].values()) for period in history)
    top = min(1.1 * totals[-1], 3 * totals[len(totals) // 2])  # a pause would flatten the rest
    edges = [steps[0] - history[0]["steps"], *steps]
    for rank in range(ranks):
        panel, splits = panels[f"rank {rank}"], [each["split_ms"][rank] for each in history]
        parts = [[split[part] for split in (splits[0], *splits)] for part in NAMES]
        areas = panel.stackplot(edges, parts, colors=_COLOURS, step="pre")
        panel.set(
            title=f"Rank {rank}", ylabel="ms a step", ylim=(0, top), xlim=(edges[0], steps[-1])
        )
        memory = [period["peak_memory_bytes"][rank] / 2**30 for period in history]
        panels["memory"].plot(steps, memory, label=f"rank {rank}")
    figure.legend(areas, NAMES.values(), loc="outside upper center", ncols=5, frameon=False)
    panels["scale"].step(steps, [period["loss_scale"] for period in history])
    panels["scale"].set(title="Loss scale", xlabel="step")
    panels["scale"].set_yscale("log", base=2)
    panels["skips"].step(steps, [period["skipped_steps"] for period in history])
    panels["skips"].set(title="Skipped steps", xlabel="step")
    panels["skips"].set_ylim(-0.05, 1.1 * max(history[-1]["skipped_steps"], 1))
    panels["skips"].yaxis.set_major_locator(MaxNLocator(5, integer=True))
    place = "card" if device == "cuda" else "host"
    highest = max(history[-1]["peak_memory_bytes"]) / 2**30
    panels["memory"].set(title=f"Peak {place} memory, GiB", xlabel="step", ylim=(0, 1.1 * highest))
    panels["memory"].legend(fontsize="small", ncols=2, frameon=False, loc="lower right")
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    return "<svg" + text.getvalue().partition("<svg")[2]
