"""Follows a checkpoint folder, and holds the versions found there."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from weightsync.contract import MAX_REFUSED, SourceOrder, SourceState, VersionInfo
from weightsync.errors import Problem, SyncError, some_of
from weightsync.store import Checkpoint, Version, seal
from weightsync.torchjobs.layouts import dcp, detect, hf, megatron_files, peft
from weightsync.torchjobs.layouts.run_folder import Candidate, list_candidates

log = logging.getLogger(__name__)

# How long files must lie unchanged. Writers in other containers cannot be seen in any other way.
SETTLE_SECONDS = 0.25
# Every checkpoint is unfinished for a while. It is reported only once nothing more happens to it.
REPORT_AFTER_SECONDS = 5.0
_MAX_MERGED = 64

# safetensors writes each file under a name that starts with .tmp.
_WATCHED = re.compile(
    r"\.(safetensors|distcp)|^(adapter_)?config\.json$|^\.(tmp|metadata)|^common\.pt$"
    r"|^(pytorch|adapter)_model.*\.bin|^model_world_size_"
)
_WRITTEN_LAST = (hf.INDEX, hf.PICKLED.index, dcp.METADATA)
_RETRY_SECONDS = 30.0  # for an invalid checkpoint, which may have taken long to find so

_Listing = dict[str, tuple[int, int, int]]  # file name to inode, size and time of change


def stamp_of(name: str, digest: str, config: object) -> str:
    return hashlib.sha256(json.dumps([name, digest, config], sort_keys=True).encode()).hexdigest()


def describe(version: Version) -> VersionInfo:
    stamp = stamp_of(version.name, version.digest, version.manifest.config)
    return VersionInfo(version.name, version.digest, stamp, version.manifest.is_adapter)


@dataclass
class _Sighting:
    """A candidate as it was last seen, and the version that it last was."""

    listing: _Listing
    since: float
    accepted: _Listing | None = None
    info: VersionInfo | None = None
    whole: _Listing | None = None  # the last time that it looked like one whole save
    invalid: tuple[Problem, float] | None = None  # why, and until when that is taken as known


class FolderSource:
    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._clock, self._sleep = clock, sleep
        self._sightings: dict[Path, _Sighting] = {}
        self._held: dict[VersionInfo, Version] = {}

    def get(self, info: VersionInfo) -> Version | None:
        return self._held.get(info)

    def versions(self) -> Mapping[VersionInfo, Version]:
        return self._held

    def scan(self, order: SourceOrder) -> SourceState:
        chosen, candidates = None, []
        try:
            assert order.path
            candidates = list_candidates(
                Path(order.path), Path(order.config) if order.config else None
            )
            chosen, problem = self._choose(order, candidates)
        except SyncError as error:
            problem = error.problem
        # After a restart, find again the versions that pods serve.
        lost = {name for digest, name in order.keep.items() if not self._holds(digest)}
        for candidate in candidates:
            seen = self._sightings.get(candidate.path)
            known_to_differ = seen and seen.info and seen.info.digest not in order.keep
            if candidate.name in lost and not known_to_differ:
                with suppress(SyncError):
                    self._take(candidate)
        earlier = None
        if chosen and chosen.stamp in order.refused and len(order.refused) < MAX_REFUSED:
            earlier = self._first_not_refused(order, candidates)
        bases: dict[str, VersionInfo] = {}
        merged: list[str] = []
        for info in (each for each in (earlier, chosen) if each and each.adapter):
            base, merged = _base_of(self._held[info].checkpoint, candidates)
            try:
                bases |= {info.stamp: self._take(base)} if base else {}
            except SyncError as error:
                message = f"the base of {info.name} cannot be used: {error}"
                chosen, earlier, problem = None, None, Problem(error.problem.reason, message[:1000])
        self._release(order, [chosen, earlier, *bases.values()], candidates)
        chosen, earlier = (each if each in self._held else None for each in (chosen, earlier))
        return SourceState(order, chosen, [*self._held], problem, earlier, bases, merged)

    def _first_not_refused(
        self, order: SourceOrder, candidates: list[Candidate]
    ) -> VersionInfo | None:
        for candidate in candidates:
            seen = self._sightings.get(candidate.path)
            if not (seen and seen.info and seen.info.stamp in order.refused):
                with suppress(SyncError):
                    return self._take(candidate)
        return None

    def _holds(self, digest: str) -> bool:
        return any(info.digest == digest for info in self._held)

    def _choose(
        self, order: SourceOrder, candidates: list[Candidate]
    ) -> tuple[VersionInfo | None, Problem | None]:
        if order.pinned:
            names = [candidate.name for candidate in candidates]
            if order.pinned not in names:
                for info in reversed(self._held):  # deleted, but still open
                    if info.name == order.pinned:
                        return info, None
                message = f"{order.path} has no {order.pinned}; it has {some_of(names, 5)}"
                raise SyncError("VersionUnavailable", message)
            candidates = [candidates[names.index(order.pinned)]]
        problem = None
        for candidate in candidates:
            try:
                return self._take(candidate), problem
            except SyncError as error:
                sighting = self._sightings[candidate.path]
                if (
                    candidate is candidates[0]
                    and self._clock() - sighting.since >= REPORT_AFTER_SECONDS
                ):
                    problem = error.problem
                if sighting.accepted:
                    break  # it is being saved again, which is no reason to go back a step
        return None, problem

    def _take(self, candidate: Candidate) -> VersionInfo:
        listing = _listing(candidate)
        sighting = self._sightings.setdefault(candidate.path, _Sighting(listing, self._clock()))
        if listing != sighting.listing:
            sighting.listing, sighting.since, sighting.invalid = listing, self._clock(), None
        unchanged = listing == sighting.accepted and not candidate.held_back
        if unchanged and sighting.info and sighting.info in self._held:
            return sighting.info
        version = self._seal(candidate, sighting)
        self._sleep(max(0.0, sighting.since + SETTLE_SECONDS - self._clock()))
        if _listing(candidate) != listing:
            raise SyncError("CheckpointUnfinished", f"{candidate.path} is still being written")
        sighting.accepted, sighting.info = listing, describe(version)
        self._held = {**self._held, sighting.info: version}  # replaced whole: other threads read it
        log.info("Found %s (%s) in %s", version.name, version.digest, candidate.path)
        return sighting.info

    def _seal(self, candidate: Candidate, sighting: _Sighting) -> Version:
        if sighting.invalid and self._clock() < sighting.invalid[1]:
            raise SyncError(sighting.invalid[0].reason, sighting.invalid[0].message)
        try:
            checkpoint = candidate.open()
            if sighting.whole:
                still = self._clock() - sighting.since >= REPORT_AFTER_SECONDS
                _require_one_save(checkpoint, sighting.whole, sighting.listing, still=still)
            sighting.whole = sighting.listing
            return seal(candidate.name, checkpoint)
        except SyncError as error:
            if error.problem.reason == "CheckpointInvalid":
                sighting.invalid = error.problem, self._clock() + _RETRY_SECONDS
            raise

    def _release(
        self, order: SourceOrder, offered: list[VersionInfo | None], candidates: list[Candidate]
    ) -> None:
        """Lets go of files, so that deleting a checkpoint frees its space."""
        # The last but one stays too: the operator may have seen it and be about to ask.
        recent = [*self._held][-2:]
        self._held = {
            info: version
            for info, version in self._held.items()
            if (info in offered or info in recent or info.digest in order.keep)
            and all(file.intact() for file in version.checkpoint.files)
        }
        if candidates:
            paths = {candidate.path for candidate in candidates}
            self._sightings = {p: seen for p, seen in self._sightings.items() if p in paths}


def _base_of(
    adapter: Checkpoint, candidates: list[Candidate]
) -> tuple[Candidate | None, list[str]]:
    """The whole checkpoint beneath an adapter, and the names of some that cannot be."""
    place = next((n for n, each in enumerate(candidates) if each.path == adapter.folder), None)
    if place is None:
        return None, []
    whole = [each for each in candidates if detect.is_whole(each.path)]
    # A model beside the steps is most often the last adapter, merged.
    before = [each for each in candidates[place:] if each.is_step and each in whole]
    named = [each for each in whole if each.path == Path(adapter.trained_on or "")]
    others = [each.name for each in whole if each not in named + before]
    return next(iter(named + before), None), others[-_MAX_MERGED:]


def _listing(candidate: Candidate) -> _Listing:
    path, listing = candidate.path, {}
    with suppress(OSError):  # opening the checkpoint says what is wrong
        if path.is_file():
            folder, files = (
                path.parent,
                [path, path.with_name(peft.CONFIG), path.with_name(hf.CONFIG)],
            )
        else:
            folder, files = path, [each for each in path.iterdir() if _WATCHED.search(each.name)]
            files += path.glob(megatron_files.RANK_FOLDERS + megatron_files.RANK_FILE)
        files += [each for each in candidate.configs if each.exists()][:1]
        for file in files:
            with suppress(FileNotFoundError):
                stat = file.stat()
                listing[os.path.relpath(file, folder)] = stat.st_ino, stat.st_size, stat.st_mtime_ns
    return listing


def _require_one_save(
    checkpoint: Checkpoint, before: _Listing, now: _Listing, *, still: bool
) -> None:
    """Between two shards of a second save to one folder, every file is valid and the mix is not."""
    shards = sorted(os.path.relpath(file.path, checkpoint.folder) for file in checkpoint.files)
    old = [name for name in shards if now.get(name) == before.get(name)]
    if old == shards or len(shards) == 1:
        return
    last = next((name for name in _WRITTEN_LAST if name in now), None)
    newest = max(now[name][2] for name in shards if name in now)
    if last and now[last] != before.get(last) and now[last][2] >= newest:
        return  # trainers write the index last
    if not old and not still:
        # Either a copy in another order, or the middle of a save after one that we missed.
        raise SyncError("CheckpointUnfinished", f"{checkpoint.folder} may still be being written")
    if old:
        raise SyncError(
            "CheckpointUnfinished",
            f"{checkpoint.folder} is partly overwritten: {some_of(old)} did not change."
            f" If that is intended, touch {last or 'them'}",
        )
