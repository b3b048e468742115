"""Holds the versions that a trainer has published."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from weightsync.contract import Assembly, Published, SourceOrder, SourceState, VersionInfo
from weightsync.errors import Problem, SyncError
from weightsync.publishing import Rejection
from weightsync.store import Version, seal
from weightsync.torchjobs.assembly import assemble
from weightsync.torchjobs.inbox import Part
from weightsync.torchjobs.source import describe

log = logging.getLogger(__name__)
_REMEMBERED, _CHECK_SECONDS = 32, 2.0


class PublishedSource:
    def __init__(self) -> None:
        self._published: list[Published] = []
        self._rejected: deque[Rejection] = deque(maxlen=4)
        self._held: dict[VersionInfo, Version] = {}  # replaced whole: other threads read it
        self._bases: dict[str, VersionInfo] = {}
        self._trouble: Problem | None = None
        self._checked_at = 0.0

    def get(self, info: VersionInfo) -> Version | None:
        return self._held.get(info)

    def versions(self) -> Mapping[VersionInfo, Version]:
        return self._held

    def add(self, assembly: Assembly, own: Mapping[str, Part]) -> None:
        mark, first, self._trouble = assembly.mark, assembly.sources[0].part, None
        try:
            version = seal(mark.name, assemble(assembly.sources, own))
        except SyncError as error:
            message = f"{mark.name} cannot be used: {error}"[:1000]
            log.warning("%s", message)
            if error.problem.reason == "CheckpointInvalid":
                self._rejected.append(Rejection(mark, "PublishInvalid", message))
            else:  # a peer did not answer, and the operator will ask again
                self._trouble = Problem("PublishIncomplete", message)
                time.sleep(0.5)
            return
        info = replace(describe(version), adapter_name=first.adapter)
        log.info("Assembled %s (%s) from %d parts", info.name, info.digest, len(assembly.sources))
        for each in self._published:
            if each.mark.key == first.base:
                self._bases[info.stamp] = each.info
        published = [each for each in self._published if each.mark != mark]
        self._published = sorted([*published, Published(mark, info)], key=lambda e: e.mark.order)
        self._held = {**self._held, info: version}

    def scan(self, order: SourceOrder) -> SourceState:
        infos = [each.info for each in self._published]
        chosen = next((e for e in reversed(infos) if order.pinned in (None, e.name)), None)
        wholes = [each for each in infos if not each.adapter]
        wanted = [chosen, *infos[-1:], *wholes[-1:], chosen and self._bases.get(chosen.stamp)]
        # Frozen weights that are published under ever new names must not pile up.
        by_digest = {each.digest: each for each in infos if each.digest in order.keep}
        wanted += [each for each in infos if order.keep.get(each.digest) == each.name]
        self._release([*wanted, *by_digest.values()])
        problem = self._trouble
        if order.pinned and chosen not in self._held:
            message = f"the trainer has not published {order.pinned}, or no longer holds it"
            problem = problem or Problem("VersionUnavailable", message)
        return SourceState(
            order,
            chosen if chosen in self._held else None,
            [*self._held],
            problem,
            bases=dict(self._bases),
            published=self._published,
            rejected=[*self._rejected],
        )

    def _release(self, wanted: list[VersionInfo | None]) -> None:
        held = {info: version for info, version in self._held.items() if info in wanted}
        if time.monotonic() > self._checked_at + _CHECK_SECONDS:  # this may call other pods
            held = {i: v for i, v in held.items() if all(f.intact() for f in v.checkpoint.files)}
            self._checked_at = time.monotonic()
        self._held, old = held, self._published[:-_REMEMBERED]
        last_held = {each.info: each for each in self._published if each.info in held}
        self._published = [e for e in self._published if e not in old or e in last_held.values()]
        stamps = {info.stamp for info in held}
        self._bases = {stamp: base for stamp, base in self._bases.items() if stamp in stamps}
