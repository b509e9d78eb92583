"""Give each rank a network namespace, joined to the others by a link of limited rate.

Everything lives inside a user namespace: it needs no root, touches no real interface, and is gone
when the last process ends.
"""

import os
import queue
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

_INSIDE = "RTX_BENCHMARK_NAMESPACE"
_ALL_PROTOCOLS, _SOL_PACKET, _PACKET_VNET_HDR = 3, 263, 15


def launch(command, ranks, rate, machines=None, delay_ms=0):
    """Run `command --as-rank R` for each rank, and give the exit status.

    With `machines`, ranks share so many namespaces. A delay needs exactly two.
    """
    if rate == "loopback":
        return _run_ranks(command, [[]] * ranks, "lo")
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if missing := [tool for tool in ("unshare", "ip", "tc") if not shutil.which(tool)]:
        sys.exit(
            f"A shaped link needs Linux with util-linux and iproute2 ({', '.join(missing)} not "
            "found). Install them, or pass --rate loopback."
        )
    if _INSIDE not in os.environ:
        inside = {_INSIDE: "1", "HF_HUB_OFFLINE": "1"}  # a pretrained model must be in the cache
        return subprocess.call(["unshare", "-rnm", *command], env=os.environ | inside)
    _wire(machines := machines or ranks, rate, is_bridged=not delay_ms)
    for source, target in [("port0", "port1"), ("port1", "port0")] if delay_ms else ():
        _relay(source, target, delay_ms / 1000)
    prefixes = [["ip", "netns", "exec", f"box{r * machines // ranks}"] for r in range(ranks)]
    return _run_ranks(command, prefixes, "eth0")


def _wire(machines, rate, *, is_bridged):
    steps = ["mount -t tmpfs none /run", "ip link add hub type bridge", "ip link set hub up"]
    for number in range(machines):
        name = f"box{number}"
        steps += [
            f"ip netns add {name}",
            f"ip link add port{number} type veth peer name eth0 netns {name}",
            f"ip link set port{number} {'master hub' * is_bridged} up",
            f"ip -n {name} address add 10.77.0.{number + 1}/24 dev eth0",
            f"ip -n {name} link set eth0 up",
            f"ip -n {name} link set lo up",
            f"tc -n {name} qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 50ms",
        ]
    for step in steps:
        if subprocess.call(step.split()):
            sys.exit(f"The link could not be set up: `{step}` failed.")


def _relay(source, target, seconds):
    """Pass frames from one port to another after a delay, since not every kernel has netem."""

    def port(name):
        raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS))
        raw.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)  # which carries offloaded checksums along
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
        raw.bind((name, 0))
        return raw

    def receive(raw):
        while True:
            frame, address = raw.recvfrom(1 << 17)
            if address[2] != socket.PACKET_OUTGOING:
                frames.put((time.monotonic() + seconds, frame))

    def send(raw):
        while True:
            due, frame = frames.get()
            time.sleep(max(due - time.monotonic(), 0))
            raw.send(frame)

    frames = queue.SimpleQueue()
    for work, name in [(receive, source), (send, target)]:
        threading.Thread(target=work, args=[port(name)], daemon=True).start()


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
