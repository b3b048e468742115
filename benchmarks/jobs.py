"""The product's jobs as processes of their own, started as the operator's exec starts them."""

import re
import secrets
import subprocess
import sys
from pathlib import Path

from hack import lab
from tests.relay.crew import Hand
from weightsync import contract
from weightsync.contract import (
    Assembly,
    Briefing,
    JobIdentity,
    LaunchReply,
    PartSource,
    SourceOrder,
)
from weightsync.operator import launch
from weightsync.publishing import Fleet, Mark


class Process(Hand):
    def __init__(self, host: str, prefix: list[str] | tuple = (), *engine: str):
        identity = JobIdentity("owner", launch.build(), host, 29999, secrets.token_hex(8))
        mark = secrets.token_hex(8)
        command = [*prefix, sys.executable, "-c", launch.BOOTSTRAP, mark]
        done = subprocess.run(
            command, input=launch.payload(identity), stdout=subprocess.PIPE, check=True
        )
        assert contract.decode(LaunchReply, done.stdout.split(b"\n")[-2]).job == identity
        super().__init__(identity, *engine)
        self._proc = next(
            each for each in Path("/proc").glob("[0-9]*") if mark in _read(each / "cmdline")
        )

    def memory(self) -> int:
        sizes = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", _read(self._proc / "status"))
        return sum(int(each) << 10 for each in sizes)

    def close(self) -> None:
        self.client.forget()
        self.client.stop()
        lab.wait_until(lambda: not self._proc.exists(), "a job to end")


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # the process has ended
        return ""


class Publications:
    """The operator's part between publish() and a version, for a trainer of one rank."""

    def __init__(self, source: Hand):
        self._source, self._keys, self._last = source, [], None
        source.client.follow(SourceOrder(None, None, {}))

    def take(self, name: str):
        source = self._source
        part = source.wait_for(lambda s: next((e for e in s.parts if e.name == name), None))
        self._keys, self.mark = [*self._keys[-1:], part.key], Mark(part.key, part.at, part.at)
        if self._last:  # the base of the delta
            source.client.follow(SourceOrder(None, None, {self._last.digest: self._last.name}))
        source.client.assemble(Assembly(self.mark, [PartSource(part, "trainer", None)]))
        self._last = source.wait_for(
            lambda s: s.source and (chosen := s.source.chosen) and chosen.name == name and chosen
        )
        return self._last

    def brief(self, served: Mark | None) -> None:
        fleet = Fleet([], "", 0, False, served, served, served)
        self._source.client.brief(Briefing(self._keys, fleet))
