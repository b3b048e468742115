"""Hosts on one switch, each behind a link of the same rate. This process is the first host."""

import os
import subprocess
from pathlib import Path

SENDER = "10.99.0.1"
_SWITCH = "ip netns exec switch"


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def build(receivers: int) -> dict[str, list[str]]:
    """Returns each receiver's address, and the words that run a command on it."""
    if not os.environ.get("BENCHMARK_ISOLATED"):
        raise SystemExit("error: this changes the network, so run it with `make bench`")
    _run("ip netns add switch", f"{_SWITCH} ip link add name bridge0 up type bridge")
    hosts = {}
    for number in range(receivers + 1):
        inside, address = _inside(number), f"10.99.0.{number + 1}"
        if number:
            _run(f"ip netns add host{number}")
            hosts[address] = inside.split()
        _run(
            f"{inside} ip link add eth0 type veth peer name port{number} netns switch",
            f"{_SWITCH} ip link set port{number} master bridge0 up",
            f"{inside} ip addr add {address}/24 dev eth0",
            f"{inside} ip link set eth0 up",
            f"{inside} ip link set lo up",
        )
    return hosts


def shape(receivers: int, megabits: int) -> None:
    """Limits every link, in both directions."""
    limit = f"root tbf rate {megabits}mbit burst {max(128, megabits // 2)}kb latency 50ms"
    for number in range(receivers + 1):
        _run(
            f"{_inside(number)} tc qdisc replace dev eth0 {limit}",
            f"{_SWITCH} tc qdisc replace dev port{number} {limit}",
        )


def bytes_sent() -> int:
    """Out of this host's interface."""
    (line,) = (each for each in Path("/proc/net/dev").read_text().splitlines() if "eth0:" in each)
    return int(line.partition(":")[2].split()[8])


def _inside(number: int) -> str:
    return f"ip netns exec host{number}" if number else ""
