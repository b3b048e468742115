"""The versions that a rollout pod holds, for its own engine and for its peers."""

import logging
import os
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import Path

from weightsync.contract import VersionInfo
from weightsync.errors import SyncError
from weightsync.store import Version
from weightsync.torchjobs import headroom
from weightsync.torchjobs.relay import delta
from weightsync.torchjobs.relay.copy import Copy
from weightsync.torchjobs.relay.index import Index, Layout
from weightsync.torchjobs.relay.stream import HEARTBEAT_SECONDS, NOTHING, GoneError, Need

log = logging.getLogger(__name__)
_LOOK_EVERY_BYTES = 16 << 20  # at the free memory
_ORDER_SECONDS = 2.0  # by which a child's order may be ahead of its parent's


@dataclass(frozen=True)
class _Held:
    info: VersionInfo
    index: Index
    copy: Copy


class Depot:
    """One thread stages a version at a time, with any number calling `put`. Any may serve."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held: dict[str, _Held] = {}  # by stamp, oldest first; replaced whole
        self._copies: dict[Layout, Copy] = {}
        self._attempt, self._expected = 0, frozenset[str]()
        self._asked_early: dict[int, float] = {}
        self._staging: _Held | None = None
        self._in_memory = self._undoable = True
        self._unwritten = self._grown = 0

    @property
    def held(self) -> list[VersionInfo]:
        return [each.info for each in self._held.values()]

    def expect(self, attempt: int, stamps: Collection[str]) -> None:
        with self._changed:
            self._attempt, self._expected, self._staging = attempt, frozenset(stamps), None
            self._asked_early = {}
            self._changed.notify_all()

    def known_index(self, stamp: str) -> Index | None:
        held = self._held.get(stamp)
        return held.index if held else None

    def begin(self, info: VersionInfo, index: Index, directory: str | None) -> list[int]:
        """Checks that there is room, and returns the chunks that must come from a peer."""
        layout = index.layout
        self.drop_unfinished(but=layout)
        copy = self._copies.get(layout)
        sums = copy.sums if copy else [NOTHING] * len(layout.chunks)
        directory = copy.directory if copy else directory
        self._in_memory = not directory or _is_in_memory(directory)
        sizes = (span.size for span, has in zip(layout.chunks, sums, strict=True) if has == NOTHING)
        self._unwritten = sum(sizes) if self._in_memory else 0
        self._undoable, self._grown = True, 0
        self._require_room(copy)
        copy = self._copies[layout] = copy or Copy(layout, directory)
        with self._changed:
            self._staging = _Held(info, index, copy)
            self._changed.notify_all()
        for number, wants in enumerate(index.sums):
            if copy.reaches(number, wants):  # it is unchanged, or this is a rollback
                copy.audit(number)
                has = copy.sums[number]
                if has != wants and (patch := copy.patch(number, has, wants)):
                    self.put(number, patch)
        return [number for number, wants in enumerate(index.sums) if copy.sums[number] != wants]

    def needs(self, numbers: Sequence[int]) -> list[Need]:
        assert self._staging
        return [(number, self._staging.copy.sums[number]) for number in numbers]

    def put(self, number: int, patch: delta.Bytes) -> None:
        """Raises ValueError, and changes nothing, unless the result is that chunk."""
        assert self._staging
        index, copy = self._staging.index, self._staging.copy
        is_new = copy.sums[number] == NOTHING and self._in_memory
        written = index.layout.chunks[number].size if is_new else 0
        try:
            history = copy.put(number, patch, index.sums[number], undoable=self._undoable)
        except ValueError:
            copy.audit(number)  # the fault may be at this end
            raise
        with self._changed:
            self._changed.notify_all()
            self._unwritten = max(0, self._unwritten - written)
            self._grown += written + history
            if self._grown >= _LOOK_EVERY_BYTES:
                self._grown = 0
                self._require_room(copy)

    def finish(self) -> Version:
        """The version's bytes stay as they are until the next `begin`."""
        staged = self._staging
        assert staged
        info, index = staged.info, staged.index
        assert staged.copy.sums == index.sums
        self._held = {k: v for k, v in self._held.items() if k != info.stamp} | {info.stamp: staged}
        return Version(info.name, index.manifest, info.digest, staged.copy.checkpoint(index))

    def keep_only(self, stamps: Collection[str]) -> None:
        """What has come of an unfinished version stays too: the next will have much in common."""
        before = {each.index.layout for each in self._held.values()}
        self._held = {
            stamp: each
            for stamp, each in self._held.items()
            if stamp in stamps and all(starmap(each.copy.reaches, enumerate(each.index.sums)))
        }
        self._discard(before - {each.index.layout for each in self._held.values()})
        for copy in self._copies.values():
            copy.keep_only([each.index for each in self._held.values() if each.copy is copy])

    def drop_unfinished(self, but: Layout | None = None) -> None:
        in_use = {but, *(each.index.layout for each in self._held.values())}
        self._discard([each for each in self._copies if each not in in_use])

    def _discard(self, layouts: Collection[Layout]) -> None:
        for layout in layouts:
            self._copies.pop(layout).discard()

    def _require_room(self, copy: Copy | None) -> None:
        if self._unwritten + _LOOK_EVERY_BYTES <= (free := headroom.free_memory()):
            return
        if self._unwritten:
            raise SyncError(
                "InsufficientMemory",
                f"staging needs {(self._unwritten + _LOOK_EVERY_BYTES) >> 20} MiB more, but"
                f" {max(free, 0) >> 20} MiB are free: raise the container's memory limit, or set"
                " transfer.stagingDir to a disk",
            )
        if copy and self._undoable:  # patching in place takes no more memory, but its history does
            log.warning("Memory is short, so earlier versions are not retained")
            self._undoable = False
            self._held = {k: each for k, each in self._held.items() if each.copy is not copy}
            copy.keep_only(())

    def index(self, stamp: str, attempt: int) -> Index | None:
        with self._changed:
            self._changed.wait_for(lambda: self._find(stamp, attempt), HEARTBEAT_SECONDS)
            found = self._find(stamp, attempt)
            return found.index if found else None

    def _find(self, stamp: str, attempt: int) -> _Held | None:
        if stamp in self._held:
            return self._held[stamp]
        # A later order may name the asker as its own parent, so it is not to be waited for.
        if stamp in self._expected and self._attempt <= attempt:
            return self._staging if self._staging and self._staging.info.stamp == stamp else None
        asked = self._asked_early.setdefault(attempt, time.monotonic())
        if attempt <= self._attempt or time.monotonic() > asked + _ORDER_SECONDS:
            raise GoneError
        return None

    def patches(self, stamp: str, index: Index, needs: Sequence[Need]) -> Iterator[bytes | None]:
        if not (copy := self._copies.get(index.layout)):
            raise GoneError
        attempt = self._attempt
        for number, has in needs:
            arrived = partial(copy.reaches, number, index.sums[number])
            while not (patch := copy.patch(number, has, index.sums[number])):
                with self._changed:
                    is_coming = stamp in self._expected and self._attempt == attempt
                    has_come = self._changed.wait_for(arrived, HEARTBEAT_SECONDS * is_coming)
                if not (has_come or is_coming):
                    raise GoneError
                if not has_come:
                    yield None
            yield patch


def _is_in_memory(directory: str) -> bool:
    try:
        device = os.stat(directory).st_dev
    except OSError as error:
        raise SyncError("StagingFailed", f"cannot use stagingDir: {error}") from error
    mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    kinds = {fields[2]: fields[fields.index("-") + 1] for fields in mounts}
    return kinds.get(f"{os.major(device)}:{os.minor(device)}") == "tmpfs"
