"""`offload.frozen` beside a resident base: memory, uploads, waits and bytes, on simulated cards.

On real cards, it times the step instead. Each run has processes of its own, and builds the same
base on every rank.
"""

import contextlib
import gc
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table, box
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_rtx as rtx

BLOCKS, RANKS = 48, 4
IS_SIMULATED = "SIMCARD_CARDS" in os.environ
CONFIGS = {"resident": {}, "offloaded": {"offload": {"frozen": True, "resident_gib": 0}}}
_LEAST_OVERLAP = 10
"""An upload that nothing hides still has a few events between its start and its wait."""


class Block(nn.Module):
    def __init__(self, width, dtype):
        super().__init__()
        self.widen = nn.Linear(width, 4 * width, bias=False, dtype=dtype).requires_grad_(False)
        self.narrow = nn.Linear(4 * width, width, bias=False, dtype=dtype).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 1, bias=False), nn.Linear(1, width, bias=False)

    def forward(self, hidden):
        return hidden + self.narrow(self.widen(hidden).tanh()) + self.up(self.down(hidden))


class Base(nn.Module):
    """It is moved to the card block by block, as `from_pretrained` with a `device_map` does."""

    def __init__(self, width, dtype, device):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, dtype).to(device) for _ in range(BLOCKS))

    def forward(self, hidden):
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return hidden.square().mean()


def host_bytes(processes):
    """Add the processes' own memory, and once each piece of shared memory, touched or not."""
    own, shared = 0, {}
    for pid in processes:
        status = Path(f"/proc/{pid}/status").read_text()
        own += 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1])
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):  # it has just been closed
                if "memfd:" in os.readlink(link):
                    shared[link.stat().st_ino] = link.stat().st_size
    return own + sum(shared.values())


class HostPeak(threading.Thread):
    def __init__(self, processes):
        super().__init__(daemon=True)
        self.processes, self.peak, self.is_over = processes, 0, threading.Event()

    def run(self):
        while not self.is_over.wait(0.05):
            self.peak = max(self.peak, host_bytes(self.processes))


def prepared(accelerator, width, tokens, dtype):
    """Return a step, the bytes of the base, and those of the adapters."""
    torch.manual_seed(0)
    net = Base(width, dtype, accelerator.device)
    optimizer = torch.optim.AdamW([p for p in net.parameters() if p.requires_grad])
    model, optimizer = accelerator.prepare(net, optimizer)
    batch = torch.randn(tokens, width, device=accelerator.device)

    def step():
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()

    trained = sum(p.nbytes for p in net.parameters() if p.requires_grad)
    return step, sum(p.nbytes for p in net.parameters()) - trained, trained


def count():
    from simcard import probes

    accelerator, sent = rtx.accelerate.RTXAccelerator(), []
    prepared(accelerator, 16, 4, torch.float32)[0]()  # which loads the code of a step
    accelerator.free_memory()
    processes = [None] * accelerator.num_processes
    dist.all_gather_object(processes, os.getpid())
    before, loading = host_bytes(processes), HostPeak(processes)
    if accelerator.is_main_process:
        loading.start()
    accelerator.wait_for_everyone()

    def note_broadcasts(_, calls):
        sent.extend(t.nbytes for each in calls if each.name == "broadcast" for t in each.tensors)

    with probes.observing_nccl(note_broadcasts):
        step, base, adapters = prepared(accelerator, 512, 4, torch.float32)
        loading.is_over.set()
        step()
    waits = probes.host_waits()
    with probes.logging_uploads() as uploads:
        step()
    waits, uploads = probes.host_waits() - waits, [u for u in uploads if u.nbytes > 2**20]
    gc.collect()
    accelerator.wait_for_everyone()
    on_cards = len(processes) * torch.cuda.memory_allocated()  # simulated ones are host memory too
    peak, on_host = torch.cuda.max_memory_allocated(), host_bytes(processes) - before - on_cards
    accelerator.wait_for_everyone()
    return {
        "Peak on a card, as a share of the base": peak / base,
        f"Host memory of {RANKS} ranks in training, in copies of the base": on_host / base,
        "Its peak while they load, with the cards' own": (loading.peak - before) / base,
        "Broadcast beside the adapters, as a share of the base": (sum(sent) - adapters) / base,
        "Host waits in a step": waits,
        "Most uploads of a weight in a micro-batch": max(
            Counter(each.address for each in uploads).values(), default=0
        ),
        "Uploads that no compute can overlap": sum(
            each.overlapping_ops < _LEAST_OVERLAP for each in uploads
        ),
    }


def clock():
    accelerator, times = rtx.accelerate.RTXAccelerator(mixed_precision="bf16"), []
    step, base, _ = prepared(accelerator, 4096, 4096, torch.bfloat16)
    for _ in range(12):
        torch.cuda.synchronize()
        started = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return {
        "A step of 4,096 tokens, in ms": 1000 * statistics.median(times[2:]),
        "Peak on a card, as a share of the base": torch.cuda.max_memory_allocated() / base,
    }


def measure(name, folder, is_simulated):
    rtx.RTXConfig(**CONFIGS[name]).save(folder / "config.yaml")
    cards = [Path(__file__).parents[1] / "tests/simcard/run", "--cards", str(RANKS)]
    ours = [sys.executable, "-m", "lightning_rtx", "run", "--config", folder / "config.yaml"]
    ranks = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    ranks += [f"--nproc-per-node={RANKS if is_simulated else 1}", "-m", __name__, folder]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # glibc then gives freed tensors back at once, as it does with those of a real base.
    variables = {"PATH": path, "MALLOC_MMAP_THRESHOLD_": "65536", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*cards, *ours, *ranks] if is_simulated else [*ours, *ranks]
    subprocess.check_call(command, env=os.environ | variables)
    return torch.load(folder / "found.pt")


def run_alone(options):
    with tempfile.TemporaryDirectory() as folder:
        found = [measure(name, Path(folder), options.device == "cpu") for name in CONFIGS]
    table = Table("", *CONFIGS, box=box.MARKDOWN)
    for row in found[0]:
        table.add_row(row, *(f"{each[row]:.3g}" for each in found))
    cards = "simulated cards, which raise on a race" if options.device == "cpu" else "one card"
    Console(width=120).print(f"\nLoRA on {BLOCKS} frozen blocks, on {cards}", table)


if __name__ == "__main__":
    figures = count() if IS_SIMULATED else clock()
    if os.environ["RANK"] == "0":
        torch.save(figures, Path(sys.argv[1], "found.pt"))
