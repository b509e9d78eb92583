"""Give each rank a network namespace, joined to the others by a link of limited rate.

Everything lives inside a user namespace: it needs no root, touches no real interface, and is gone
when the last process ends.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_INSIDE = "RTX_BENCHMARK_NAMESPACE"


def is_inside():
    return _INSIDE in os.environ


def launch(command, ranks, rate):
    """Run `command --as-rank R` for each rank, and give the exit status."""
    if rate == "loopback":
        return _run_ranks(command, [[]] * ranks, "lo")
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool)]:
        sys.exit(
            f"A shaped link needs Linux with util-linux and iproute2 ({', '.join(missing)} not "
            "found). Install them, or pass --rate loopback."
        )
    if not is_inside():
        return subprocess.call(["unshare", "-rnm", *command], env=os.environ | {_INSIDE: "1"})
    _wire(ranks, rate)
    return _run_ranks(command, [["ip", "netns", "exec", f"rank{r}"] for r in range(ranks)], "eth0")


def _wire(ranks, rate):
    steps = ["mount -t tmpfs none /run", "ip link add hub type bridge", "ip link set hub up"]
    for rank in range(ranks):
        name = f"rank{rank}"
        steps += [
            f"ip netns add {name}",
            f"ip link add port{rank} type veth peer name eth0 netns {name}",
            f"ip link set port{rank} master hub up",
            f"ip -n {name} address add 10.77.0.{rank + 1}/24 dev eth0",
            f"ip -n {name} link set eth0 up",
            f"ip -n {name} link set lo up",
            f"tc -n {name} qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 50ms",
        ]
    for step in steps:
        if subprocess.call(step.split()):
            sys.exit(f"The link could not be set up: `{step}` failed.")


def _run_ranks(command, prefixes, interface):
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": interface,
            "RTX_BENCHMARK_STORE": Path(folder, "store").as_uri(),
        }
        processes = [
            subprocess.Popen([*prefix, *command, "--as-rank", str(rank)], env=environment)
            for rank, prefix in enumerate(prefixes)
        ]
        try:
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.5)
        finally:
            for process in processes:
                process.kill()
                process.wait()
    return int(any(codes))
