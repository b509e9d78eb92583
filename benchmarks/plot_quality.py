"""Draw the results of the quality suite: held-out loss against steps, and against time.

python -m benchmarks.plot_quality RESULTS PICTURE
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import models

TITLES = {"GPT2": "distilgpt2", "ResNet": "ResNet-18", "Text": "Small language model"}


def draw(by_steps, by_time, task, records):
    """A line is the first seed, and the band is the range of DDP's seeds."""
    timings = {each["name"]: each for each in records if each["rate"] != "loopback"}
    runs = [
        e for e in records if e["rate"] == "loopback" and e["steps"] == getattr(models, task).steps
    ]
    seeds = np.array([each["curve"][1:] for each in runs if each["name"] == "DDP"])
    by_steps.fill_between(seeds[0, :, 0], seeds[..., 1].min(0), seeds[..., 1].max(0), color="0.85")
    firsts = {each["name"]: each for each in runs if each["seed"] == 0}
    for name, timing in timings.items():
        steps, losses = np.array(firsts[name]["curve"][1:]).T
        by_steps.plot(steps, losses, ".-", label=name)
        by_time.plot(steps * timing["seconds"], losses, ".-")
    by_steps.set(title=TITLES[task], xlabel="steps", ylabel="held-out loss")
    by_time.set(xlabel=f"seconds on {timings['DDP']['rate']}/s", ylabel="held-out loss")


def main(results, picture):
    records = [json.loads(line) for line in Path(results).read_text().splitlines()]
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    panels = figure.subplots(2, len(TITLES))
    for task, column in zip(TITLES, panels.T, strict=True):
        draw(*column, task, [e for e in records if (e["task"], e["ranks"]) == (task, 2)])
    lines, names = panels[0, 0].get_legend_handles_labels()
    figure.legend(lines, names, loc="outside upper center", ncols=len(names), frameon=False)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
