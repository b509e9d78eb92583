"""Run what only a real card can show, most valuable first, and print a table to paste.

python -m tests.cuda.real_cards [PART...]

Each part ends within ten minutes. What it has not reached by then counts as not finished.
"""

import argparse
import importlib.metadata
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import torch

import lightning_rtx
from tests.conftest import IS_SIMULATED
from tests.package.scripts import ROOT

LIMIT_SECONDS, GRACE_SECONDS = 540, 30
NCCL = "not over-gloo"
SPEED = "speed"
PARTS = {  # the expression that selects a part's tests, and their places under tests/
    "kernels": ("not int4 and not fp16 and not bf16", "codecs"),
    SPEED: None,
    "default": (NCCL, "front_ends cuda/test_streams.py cuda/test_programs.py ring/test_hook.py"),
    "full-card": (NCCL, "elastic/test_recovery.py::test_a_card_that_is_really_full_recovers"),
    "frozen": (NCCL, "frozen"),
    "lost-ranks": (NCCL, "cuda/test_lost_ranks.py ring/test_faults.py"),
    "sharding": (NCCL, "transforms/test_sharding.py transforms/test_param_compression.py"),
    "memory": (
        NCCL,
        "transforms/test_offload.py transforms/test_amp.py transforms/test_recompute.py",
    ),
    "local-steps": (NCCL, "local_steps ring/test_error_feedback.py"),
    "shares": (NCCL, "elastic/test_shares.py"),
    "saves": (NCCL, "durability release"),
    "ring": (NCCL, "cuda/test_executors.py ring/test_all_reduce.py"),
    "other-kernels": ("int4 or fp16 or bf16", "codecs"),
    "gloo": ("over-gloo", "front_ends ring/test_hook.py transforms/test_offload.py"),
}


def run_for_a_while(arguments, output=None):
    """Give a Python program's exit status, or None if it had to be stopped."""
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=output) as process:
        try:
            return process.wait(LIMIT_SECONDS)
        except subprocess.TimeoutExpired:
            started = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGINT)  # on which pytest still writes its results
            _, left = psutil.wait_procs([psutil.Process(process.pid), *started], GRACE_SECONDS)
            for each in left:
                each.kill()
            return None


def run_tests(expression, places, folder):
    """Give the counts of passed, failed and skipped tests, the failures' names, and the status."""
    results = folder / "results.xml"
    selection = "-m", "gpu and not triton and not simulated", "-k", expression
    paths = [f"tests/{place}" for place in places.split()]
    status = run_for_a_while(["-m", "pytest", "-q", f"--junitxml={results}", *selection, *paths])
    cases = ElementTree.parse(results).findall(".//testcase[@name]") if results.exists() else []
    failed = [case.get("name") for case in cases if case.findall("failure") + case.findall("error")]
    skipped = sum(case.find("skipped") is not None for case in cases)
    return (len(cases) - len(failed) - skipped, len(failed), skipped), failed, status


def measure_speed(folder):
    """Give the table of the kernels' speed beside a copy's, and the status."""
    with (table := folder / "speed.md").open("w") as file:
        arguments = "kernels", "--device", "cuda", "--rate", "loopback", "--rounds", "5"
        status = run_for_a_while(["-m", "benchmarks", *arguments], file)
    return table.read_text().strip(), status


def describe_machine():
    names = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    versions = [f"lightning-rtx {lightning_rtx.__version__}", f"torch {torch.__version__}"]
    for package in ("triton", "lightning", "accelerate"):
        found = importlib.metadata.distributions(name=package)
        versions += [f"{package} {each.version}" for each in found][:1]
    versions.append(f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}")
    kind = "Simulated cards, which are no GPUs" if IS_SIMULATED else "Cards"
    return f"{kind}: {names}. Versions: {', '.join(versions)}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}: choose from {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        parser.error("torch sees no card. Without one, run `make test-simcard`.")
    rows = ["| Part | Result | Passed | Failed | Skipped | Minutes |", "| --- " * 6 + "|"]
    notes, statuses = [], []
    for part in parts:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            if part == SPEED:
                counts = "", "", ""
                table, status = measure_speed(Path(folder))
                notes.append(table)
            else:
                counts, failed, status = run_tests(*PARTS[part], Path(folder))
                notes += [f"Failed in {part}: `{name}`" for name in failed]
        statuses.append(status)
        result = {0: "ok", None: "NOT FINISHED"}.get(status, "FAILED")
        cells = part, result, *counts, f"{(time.monotonic() - started) / 60:.1f}"
        rows.append(f"| {' | '.join(map(str, cells))} |")
        # After each part, so that a run which is cut short has its table too.
        print("", describe_machine(), "\n".join(rows), *notes, sep="\n\n", flush=True)
    return int(set(statuses) != {0})


if __name__ == "__main__":
    sys.exit(main())
