"""What the lossy settings cost in held-out loss. docs/benchmarks.md has these figures' method."""

LOCAL_STEPS = "local steps"
_PERCENT = {
    "int4": {2: 0.1, 8: 0.3},
    "int2": {2: 0.4, 8: 0.5},
    LOCAL_STEPS: {2: 2.5, 4: 6.0, 8: 11},
}
"""Over DDP's loss, by the number of workers."""


def loss_text(setting: str, workers: int) -> str:
    """Say what it has cost on the fewest workers measured that are no fewer than these."""
    measured = _PERCENT[setting]
    count = min((each for each in measured if each >= workers), default=max(measured))
    return f"On {count} workers, {setting} raised a small model's loss by {measured[count]:g}%."
