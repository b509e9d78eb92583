"""Set up a slow link, run the suites on it, and print their tables."""

import argparse
import importlib
import os
import subprocess
import sys

from benchmarks import network

SUITES = [
    "kernels",
    "all_reduce",
    "step",
    "transaction",
    "checks",
    "report",
    "front_ends",
    "memory",
    "options",
    "sharding",
    "shapes",
]
# What else a run with no suite measures, each on a link of its own.
OTHER_LINKS = [
    "scaling --ranks 8 --rate loopback",
    "all_reduce --ranks 8 --rate 500mbit --rounds 7",
    "all_reduce --rate 10gbit",
    "all_reduce step shapes --rate loopback",
    "all_reduce step --rate 250mbit --rounds 7 --buckets 8",
    "report --rate 250mbit",
    "report --rate 3gbit",
    "local_steps --rate 50mbit --rounds 3",
    "local_steps --rate 50mbit --rounds 3 --tokens 48",
    "sharding --only offload --rate loopback",
    "peak shares --rate loopback",
    "shares --ranks 3 --rate loopback",
    "frozen",
    "modelled",
]
ALONE = {"frozen", "modelled"}
"""These need no link, and start their own ranks."""
ON_REQUEST = ["scaling", "peak", "shares", "local_steps", "frozen", "modelled", "quality"]


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        help=f"any of {', '.join(SUITES)} (default: all), or {', '.join(ON_REQUEST)}",
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rate", default="1gbit", help="as tc reads it, or 'loopback'")
    parser.add_argument("--buckets", type=float, nargs="+", default=[1, 2, 4, 8, 25], help="in MiB")
    parser.add_argument("--rounds", type=int, default=20, help="turns that each contender gets")
    parser.add_argument("--only", help="time only the contenders whose name matches this regex")
    parser.add_argument("--machines", type=int, help="group the ranks into so many machines")
    parser.add_argument("--delay", type=float, default=0, help="ms each way, between two machines")
    parser.add_argument(
        "--tokens", type=int, default=128, help="a rank's, in local_steps; up to 128"
    )
    quality = parser.add_argument_group("the quality suite")
    quality.add_argument("--task", default="Text", help="Text, Images, GPT2 or ResNet")
    quality.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    quality.add_argument("--steps", type=int, help="in place of the task's own number")
    quality.add_argument("--results", help="a file to which each run adds a line, for plot_quality")
    parser.add_argument("--as-rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.suites) - {*SUITES, *ON_REQUEST}:
        parser.error(f"unknown suite {', '.join(unknown)}: choose from {', '.join(SUITES)}")
    if options.ranks < 2:
        parser.error("--ranks must be at least 2")
    if options.delay and (options.machines or options.ranks) != 2:
        parser.error("--delay needs two machines")
    options.suites = options.suites or SUITES
    return options


def main():
    options = parse_options()
    if options.as_rank is not None:
        from benchmarks import harness

        harness.run_rank(options)
        return 0
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    program, arguments = [sys.executable, "-m", "benchmarks"], sys.argv[1:]
    if len(options.suites) > 1:  # each gets new ranks, since it leaves their memory changed
        flags = [each for each in arguments if each not in options.suites]
        runs = [[suite, *flags] for suite in options.suites]
        runs += [] if arguments else map(str.split, OTHER_LINKS)
        return max([subprocess.call([*program, *each]) != 0 for each in runs])
    if options.suites[0] in ALONE:
        return importlib.import_module(f"benchmarks.{options.suites[0]}").run_alone(options)
    link = options.rate, options.machines, options.delay
    return network.launch([*program, *arguments], options.ranks, *link)


if __name__ == "__main__":
    sys.exit(main())
