"""A step of a 1.1B model on cards, by the simulator's model of time. Nothing here is measured.

The package and torch run as they would on cards, at the real shapes, on tensors without values.
"""

import argparse
import itertools
import logging
import re
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table, box
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.utils.data import DataLoader

import lightning_rtx as rtx
from benchmarks.step import Peer, no_communication
from lightning_rtx.testing import spawn
from lightning_rtx.testing._cards import trainer_shape

SIMCARD = Path(__file__).parents[1] / "tests/simcard/run"
WIDTH, HIDDEN, HEADS, KEY_HEADS, WORDS, CONTEXT, TOKENS = 2048, 5632, 32, 4, 32000, 2048, 4096
GIGABYTES, WARM_UP = (3, 12, 25), 2
QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)
FREE = "no communication"


def in_bf16(state, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Under its own name, DDP refuses this hook in a CPU build of torch."""
    return bf16_compress_hook(state, bucket)


CONTENDERS = {
    FREE: partial(Peer, 25, no_communication),
    "DDP": partial(Peer, 25),
    "DDP, bf16 hook": partial(Peer, 25, in_bf16),
} | {
    f"rtx, {codec}": partial(rtx.RTXStrategy, {"ring": {"compression": codec}})
    for codec in ("int8", "int4", "int2")
}


class Adapted(nn.Linear):
    """A frozen layer with LoRA of rank 16."""

    def __init__(self, inputs, outputs, bias):
        super().__init__(inputs, outputs, bias, dtype=torch.bfloat16)
        self.requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 16, False), nn.Linear(16, outputs, False)

    def reset_parameters(self):
        nn.init.constant_(self.weight, 0.01)

    def forward(self, hidden):
        return super().forward(hidden) + self.up(self.down(hidden))


class Block(nn.Module):
    """TinyLlama's, without the rotary embedding."""

    def __init__(self, linear):
        super().__init__()
        keys = WIDTH // HEADS * KEY_HEADS
        self.query, self.key, self.value = (linear(WIDTH, n, False) for n in (WIDTH, keys, keys))
        self.out = linear(WIDTH, WIDTH, False)
        self.gate, self.up = linear(WIDTH, HIDDEN, False), linear(WIDTH, HIDDEN, False)
        self.down = linear(HIDDEN, WIDTH, False)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))

    def forward(self, hidden):
        def heads(layer):
            found = layer(normed).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            return found.repeat_interleave(HEADS // found.shape[1], 1)

        normed = self.norms[0](hidden).bfloat16()
        # The simulator has no CUDA attention, and times this op as flash attention.
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        mixed, _ = attend(*map(heads, (self.query, self.key, self.value)), is_causal=True)
        hidden = hidden + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](hidden).bfloat16()
        return hidden + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


class Llama(L.LightningModule):
    def __init__(self, layers=22):
        super().__init__()
        with torch.device("cuda"):
            self.embedding = nn.Embedding(WORDS, WIDTH)
            self.blocks = nn.Sequential(*(Block(nn.Linear) for _ in range(layers)))
            self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS, False))

    def training_step(self, batch):
        logits = self.head(self.blocks(self.embedding(batch)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch.flatten())

    def on_train_end(self):
        self.optimizers().state.clear()

    def cpu(self):
        """Lightning's teardown would bring gigabytes of zeros to the host."""
        return self

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], fused=True)


class FrozenBlocks(Llama):
    """Eight of its blocks with adapters. Their weights have real values, on the host."""

    def __init__(self):
        L.LightningModule.__init__(self)
        self.blocks = nn.Sequential(*(Block(Adapted) for _ in range(8)))

    def training_step(self, batch):
        hidden = torch.zeros(*batch.shape, WIDTH, device=self.device, requires_grad=True)
        for block in self.blocks:
            hidden = torch.utils.checkpoint.checkpoint(block, hidden, use_reentrant=False)
        return hidden.sum()


class Clock(L.Callback):
    """After the warm-up, each link gets a step that it times, from one step's end to the next's."""

    def __init__(self):
        self.marks = []

    def on_train_batch_end(self, trainer, *_):
        from simcard import timing

        self.marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(True)))
        link = GIGABYTES[min(max(trainer.global_step - WARM_UP, 0), len(GIGABYTES) - 1)]
        torch.ops.simcard.set_rates(*timing.Rates(link_bytes=link * 1e9))

    def milliseconds(self):
        torch.cuda.synchronize()
        marks = self.marks[WARM_UP - 1 :]
        return [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]


def step_times(make_strategy, make_module):
    from simcard import timing

    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning.*")
    rows = torch.zeros(TOKENS // CONTEXT, CONTEXT, dtype=torch.long)
    trainer = L.Trainer(
        strategy=make_strategy(),
        accelerator="cuda",
        precision="bf16-mixed",
        max_steps=WARM_UP + len(GIGABYTES),
        callbacks=[clock := Clock()],
        use_distributed_sampler=False,
        **QUIET | trainer_shape(),
    )
    with timing.hollow(), timing.modelled(timing.Rates()):
        trainer.fit(make_module(), DataLoader([rows] * trainer.max_steps, None, pin_memory=True))
        return clock.milliseconds()


def exchanges(rank, only):
    chosen = {
        name: make for name, make in CONTENDERS.items() if name == FREE or re.search(only, name)
    }
    return {name: step_times(make, Llama) for name, make in chosen.items()}


def uploads(rank):
    configs = {FREE: {}} | {
        f"offload.frozen, {name}": {"offload": {"frozen": True, "resident_gib": gib}}
        for name, gib in [("none resident", 0), ("half resident", 0.33)]
    }
    makers = {name: partial(rtx.RTXStrategy, config) for name, config in configs.items()}
    return {name: step_times(make, FrozenBlocks) for name, make in makers.items()}


def shares(times):
    free = times.pop(FREE)
    for name, found in times.items():
        yield name, f"{free[0]:.0f}", *(f"{free[0] / each:.3f}" for each in found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", type=int, nargs="*", default=[2, 4, 8])
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    table = Table("", "", "free ms", *(f"{each} GB/s" for each in GIGABYTES), box=box.MARKDOWN)
    run = partial(spawn, backend="nccl", timeout=3600)
    for cards in options.cards:
        for row in shares(run(exchanges, cards, options.only)[0]):
            table.add_row(f"{cards} cards", *row)
    if re.search(options.only, "offload.frozen"):
        for row in shares(run(uploads, 1)[0]):
            table.add_row("LoRA on 1 card", *row)
    Console(width=120).print("Modelled: a step's speed as a share of that with a free link", table)


def run_alone(options):
    """Stock Lightning has a race at its start, so races only warn."""
    cards = [sys.executable, SIMCARD, "--cards", "8", "--gib", "80", "--races", "warn"]
    return subprocess.call([*cards, sys.executable, "-m", __name__, "--only", options.only or ""])


if __name__ == "__main__":
    main()
