"""Configs whose ring rounds nothing, so that a run can be compared closely with one process."""

EXACT = {"ring": {"compression": "none"}}


def exact(**sections):
    return sections | {"ring": {"compression": "none", "timeout": 30} | sections.get("ring", {})}


def sharded(stage, **fields):
    """Stage 0 is no sharding."""
    return exact(sharding={"enable": bool(stage), "stage": stage or 1, **fields})
