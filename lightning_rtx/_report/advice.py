"""Put a verdict into words, and find the one change that would gain most."""

from typing import Any, NamedTuple

from lightning_rtx._comm.codecs.formats import CODECS
from lightning_rtx._config.costs import LOCAL_STEPS, loss_text
from lightning_rtx._report.summary import Summary

NO_GAIN = 1.05
"""Under this many times DDP's estimated speed, a run has gained nothing that we can tell."""
_VERDICTS = {
    "compute": "Computing takes most of the step, and no wait is a large part of it.",
    "data": "The step waits for its data.",
    "link": "The step waits for the link.",
    "straggler": "The step waits for a slower rank.",
    "upload": "The step waits for uploads of frozen weights.",
}


class Advice(NamedTuple):
    """A change in words, and as sections of the config if it is one of those."""

    text: str
    config: dict[str, Any] | None = None


def verdict_text(summary: Summary) -> str:
    if summary.verdict == "straggler" and summary.slowest_rank is not None:
        return f"The step waits for rank {summary.slowest_rank}, which is slower."
    return _VERDICTS[summary.verdict] if summary.verdict else "Too few steps were timed."


def advise(summary: Summary) -> Advice | None:
    choose = {
        "compute": _for_compute,
        "data": _for_data,
        "link": _for_link,
        "straggler": _for_straggler,
        "upload": _for_upload,
    }
    return choose[summary.verdict](summary) if summary.verdict else None


def _for_compute(summary: Summary) -> Advice:
    setup, config = summary.setup, summary.setup.config
    if setup.device == "cuda" and setup.precision == "32-true":
        return Advice("Compute in half precision.", {"amp": {"enable": True, "dtype": "bf16"}})
    if config.offload.enable:
        return Advice("If the optimizer fits, keep it on the card.", {"offload": {"enable": False}})
    if config.recompute.enable:
        return Advice("If the activations fit, keep them.", {"recompute": {"enable": False}})
    return _without_ring(summary) or Advice("No setting of this package would gain much more.")


def _without_ring(summary: Summary) -> Advice | None:
    config = summary.setup.config
    is_lossy = config.ring.compression_for(summary.setup.gradient_bytes) != "none"
    needs_ring = config.sharding.enable or config.local_steps.enable
    if summary.gain and summary.gain < NO_GAIN and is_lossy and not needs_ring:
        return Advice("DDP's own all-reduce would do, and is exact.", {"ring": {"enable": False}})
    return None


def _for_data(_: Summary) -> Advice:
    return Advice(
        "Load batches ahead, as with DataLoader(num_workers=4, persistent_workers=True), or "
        "prepare the samples before the run. No setting of this package would help."
    )


def _for_link(summary: Summary) -> Advice:
    setup, counters, config = summary.setup, summary.counters, summary.setup.config
    codec, sharding = config.ring.compression_for(setup.gradient_bytes), config.sharding
    sending = counters.bytes_sent / summary.steps / (setup.link_rate or float("inf"))
    accumulate = Advice("Give each step more samples, in a larger batch or by accumulation.")
    if not config.ring.enable:
        return Advice("Compress the gradients.", {"ring": {"enable": True}})
    if sending < summary.split["link"] / 2:
        text = f"That is the time of its messages, not of their bytes. {accumulate.text}"
        return _without_ring(summary) or Advice(text)
    if config.local_steps.enable:
        fields: dict[str, Any] = {"enable": True, "every": 2 * config.local_steps.every}
        return Advice("Exchange less often, at some cost in loss.", {"local_steps": fields})
    if not 0 < CODECS[codec].bits <= 8:
        return Advice("Compress the gradients.", {"ring": {"compression": "int8"}})
    if sharding.enable and sharding.param_compression == "none":
        fields = {"enable": True, "stage": sharding.stage, "param_compression": "int8"}
        return Advice("Compress the weights too.", {"sharding": fields})
    is_guarded = setup.precision is not None
    # Backward hides the rest, so half the bytes end a wait that is under half the sending.
    if codec == "int8" and (summary.split["link"] < sending / 2 or not is_guarded):
        return Advice(f"Send less. {loss_text('int4', setup.ranks)}", _with("int4"))
    if codec != "int2" and is_guarded:
        return Advice(f"Send less. {loss_text('int2', setup.ranks)}", _with("int2"))
    if is_guarded and not sharding.enable and summary.split["link"] > summary.seconds / 2:
        text = f"Let the workers train apart. {loss_text(LOCAL_STEPS, setup.workers)}"
        return Advice(text, _with("int4") | {"local_steps": {"enable": True}})
    return accumulate


def _with(compression: str) -> dict[str, Any]:
    return {"ring": {"compression": compression}}


def _for_straggler(summary: Summary) -> Advice:
    setup, elasticity = summary.setup, summary.setup.config.elasticity
    if summary.slowest_rank is None:
        return Advice(
            "Which rank that is changes from step to step. Give the ranks batches of about the "
            "same cost, as by grouping the samples by length."
        )
    batch = elasticity.global_batch_size or round(summary.samples)
    can_share = setup.precision and not elasticity.shares and setup.config.sharding.stage < 2
    if not (can_share and batch > setup.ranks):
        return Advice("Give it less work, or find what slows it down, such as heat or a logger.")
    fields = {"enabled": True, "global_batch_size": batch, "shares": "auto"}
    return Advice(
        "Give each rank a share of the batch that fits its speed.", {"elasticity": fields}
    )


def _for_upload(summary: Summary) -> Advice:
    if summary.setup.config.offload.resident_gib != "auto" and summary.setup.device == "cuda":
        fields = {"frozen": True, "resident_gib": "auto"}
        return Advice("Keep as much of the base on the card as fits.", {"offload": fields})
    return Advice("Use larger micro-batches, which hide more of each upload, or a quantised base.")
