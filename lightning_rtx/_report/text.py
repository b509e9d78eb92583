"""Show a summary as a few lines, or as the data of a JSON file."""

from typing import Any

from rich.filesize import decimal

from lightning_rtx._config import as_yaml
from lightning_rtx._errors import plural
from lightning_rtx._report.advice import NO_GAIN, advise, verdict_text
from lightning_rtx._report.summary import Summary
from lightning_rtx._report.timeline import PARTS

NAMES = dict(zip(PARTS, ["compute", "data", "link", "slower rank", "uploads"], strict=True))


def lines(summary: Summary, when: str) -> list[str]:
    """`when` says which report this is, as in "after" or "so far,"."""
    setup, steps = summary.setup, summary.steps
    ranks = f"{setup.ranks} {plural('rank', setup.ranks)}"
    body = [*_time(summary), _resources(summary), *_gain(summary)]
    body.append(f"Verdict: {summary.verdict or 'none'}. {verdict_text(summary)}")
    if advice := advise(summary):
        body.append(advice.text)
        body += [f"  {line}" for line in as_yaml(advice.config or {}).splitlines()]
    title = f"lightning-rtx report {when} {steps:,} {plural('step', steps)} on {ranks}"
    return [title, *(f"  {line}" for line in body)]


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{seconds < 0.01:d}f} ms"


def _time(summary: Summary) -> list[str]:
    if not summary.split:
        return []
    seconds = summary.seconds
    first = f"A step takes {_milliseconds(seconds)}"
    if summary.samples:
        first += f", for {summary.samples / seconds:,.1f} samples a second"
    if summary.other_steps > 1:
        first += (
            f". Left out: {summary.other_steps:,} steps with the start or a pause, such as a "
            f"validation, which took {summary.other_seconds:,.1f} s"
        )
    shown = [part for part in PARTS if part != "upload" or summary.setup.config.offload.frozen]
    parts = [
        f"{NAMES[part]} {_milliseconds(summary.split[part])} ({summary.split[part] / seconds:.0%})"
        for part in shown
    ]
    found = [f"{first}.", f"Of that, {parts[0]}, and waiting for: {', '.join(parts[1:])}."]
    if len(summary.memory) < summary.setup.ranks:
        found.append("These are rank 0's times alone, so the link's includes any slower rank.")
    return found


def _resources(summary: Summary) -> str:
    counters, facts = summary.counters, []
    if summary.memory:
        place = "on each card" if summary.setup.device == "cuda" else "of each rank"
        peaks = ", ".join(f"{each / 2**30:.3g}" for each in summary.memory)
        facts.append(f"Peak memory {place}: {peaks} GiB.")
    if counters.skipped_steps is not None:
        facts.append(
            f"{counters.skipped_steps:,} {plural('step', counters.skipped_steps)} skipped."
        )
    sent, saved = int(counters.bytes_sent), int(counters.ddp_bytes - counters.bytes_sent)
    change = f"{decimal(saved)} saved" if saved >= 0 else f"{decimal(-saved)} more than under DDP"
    return " ".join([*facts, f"A rank has sent {decimal(sent)}: {change}."])


def _gain(summary: Summary) -> list[str]:
    setup = summary.setup
    if setup.ranks == 1 or not setup.config.ring.enable:
        reason = "there is no link" if setup.ranks == 1 else "the ring is off"
        return [f"This run has gained nothing in speed, since {reason}."]
    if not (summary.gain and summary.ddp_seconds):
        return []
    gain = f"{summary.gain:.1f} times as long"
    gain = gain if summary.gain >= NO_GAIN else "so this run has gained nothing in speed"
    rate = setup.link_gigabits
    source = f"the link's measured {rate:.3g} Gbit/s" if rate else "a timed all-reduce"
    return [
        f"Under DDP it would take about {_milliseconds(summary.ddp_seconds)}, {gain}. That is an "
        f"estimate, from {source}."
    ]


def as_data(summary: Summary, *, is_final: bool) -> dict[str, Any]:
    setup, counters, advice = summary.setup, summary.counters, advise(summary)

    def split(seconds: Any, steps: int = 1) -> dict[str, float]:
        return {
            part: 1000 * float(each) / steps for part, each in zip(PARTS, seconds, strict=False)
        }

    return {
        "verdict": summary.verdict,
        "verdict_text": verdict_text(summary),
        "advice": advice and advice._asdict(),
        "is_final": is_final,
        "model": setup.model,
        "device": setup.device,
        "ranks": setup.ranks,
        "steps": summary.steps,
        "timed_steps": summary.timed_steps,
        "step_ms": 1000 * summary.seconds or None,
        "split_ms": split(summary.split.values()),
        "slowest_rank": summary.slowest_rank,
        "samples_per_second": summary.samples / summary.seconds if summary.samples else None,
        "peak_memory_bytes": list(map(int, summary.memory)),
        "skipped_steps": counters.skipped_steps,
        "bytes_sent": int(counters.bytes_sent),
        "bytes_saved": int(counters.ddp_bytes - counters.bytes_sent),
        "link_gigabits_per_second": setup.link_gigabits,
        "estimated_ddp_step_ms": summary.ddp_seconds and 1000 * summary.ddp_seconds,
        "estimated_speedup": summary.gain,
        "history": [
            {
                "last_step": period.last_step + 1,
                "steps": period.sums.steps,
                "split_ms": [split(each, period.sums.steps) for each in period.sums.rank_splits],
                "peak_memory_bytes": list(map(int, period.memory)),
                "loss_scale": period.loss_scale,
                "skipped_steps": period.skipped_steps,
            }
            for period in summary.periods
        ],
    }
