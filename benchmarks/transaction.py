"""What it costs to agree on each step: in fp32 beside no guard, in fp16 beside `GradScaler`."""

from functools import partial

import torch
from lightning.pytorch.strategies import DDPStrategy

import lightning_rtx as rtx
from benchmarks import workload
from benchmarks.harness import show, take_turns
from lightning_rtx._session.ddp import ddp_arguments


class RingAlone(DDPStrategy):
    """The ring under Lightning's own precision plugin."""

    def __init__(self):
        super().__init__(
            **ddp_arguments(rtx.RTXConfig(), {}, workload.Transformer(), torch.device("cpu"), 2)
        )

    def _register_ddp_hooks(self):
        rtx.Ring().attach(self.model)


def whole_steps(options):
    trainings = {
        (name, clip): workload.Training(make, options, gradient_clip_val=clip)
        for name, make in [("stock", RingAlone), ("rtx", partial(rtx.RTXStrategy, {}))]
        for clip in (None, 0.1)
    }
    return workload.race(trainings, options)


def updates(options):
    """From the scaled loss to the new scale. The model's passes are left out: on CPU they take
    seconds in fp16, and would hide any difference."""
    parameters = list(workload.Transformer().to(options.device).parameters())
    optimizer = torch.optim.AdamW(parameters, 0.0, fused=True)
    scaled = [torch.randn_like(parameter) * 100 for parameter in parameters]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)

    def refill():
        torch._foreach_copy_([parameter.grad for parameter in parameters], scaled)

    def update(scaler, clip):
        scaler.scale(parameters[0].flatten()[0].detach())
        if clip and isinstance(scaler, rtx.LossScaler):  # as the front ends clip
            scaler._session.clip([optimizer], clip, in_step=True, is_observed=False)
        elif clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters, clip)
        scaler.step(optimizer)
        scaler.update()

    makers = {"stock": partial(torch.amp.GradScaler, options.device), "rtx": rtx.LossScaler}
    contenders = {
        (name, clip): partial(update, make(), clip)
        for name, make in makers.items()
        for clip in (None, 0.1)
    }
    return take_turns(contenders, options, prepare=refill)


def run(options):
    rows = []
    for title, times in [("fp32 step", whole_steps(options)), ("fp16 update", updates(options))]:
        for clip in (None, 0.1):
            stock, ours = (times.get((name, clip), torch.nan) for name in ("stock", "rtx"))
            rows.append((title + ", clipped" * bool(clip), stock * 1e3, ours * 1e3, ours / stock))
    show("The step's transaction", ["", "stock ms", "rtx ms", "rtx's time over stock's"], rows)
