"""Finds, among the parts in all trainer pods, the version to assemble next."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from weightsync import grid
from weightsync.contract import Assembly, PartSource, SourceState
from weightsync.errors import Problem, some_of
from weightsync.publishing import Mark, Rejection

REPORT_AFTER_SECONDS = 5.0  # every version is incomplete for a moment


@dataclass(frozen=True)
class Gathering:
    assemble: Assembly | None = None
    problem: Problem | None = None  # with the newest that was published
    rejected: list[Rejection] = field(default_factory=list)
    incomplete: bool = False


@dataclass(frozen=True)
class _Publication:
    assembly: Assembly
    missing: list[str]
    fault: str | None

    @property
    def mark(self) -> Mark:
        return self.assembly.mark


def gather(
    parts: Iterable[PartSource], source: SourceState, pinned: str | None, now: float
) -> Gathering:
    known = sorted(_publications(parts), key=lambda each: each.mark.order, reverse=True)
    rejected = {each.mark: each for each in source.rejected}
    for each in known:
        if each.fault:
            message = f"{each.mark.name} cannot be used: {each.fault}"[:1000]
            rejected[each.mark] = Rejection(each.mark, "PublishInvalid", message)
    usable = [each for each in known if not each.missing and each.mark not in rejected]
    held = [each.mark for each in source.published if each.info in source.held]
    done = [each.mark for each in source.published if pinned in (None, each.mark.name)]

    def is_news(each: _Publication) -> bool:
        """The newest version counts as news again if the job has lost it."""
        newer = [mark for mark in done if mark.order >= each.mark.order]
        return pinned in (None, each.mark.name) and not any(
            mark.key != each.mark.key or mark in held for mark in newer
        )

    def is_held(key: str | None, before: Mark) -> bool:
        return key is None or any(mark.key == key and mark.at <= before.at for mark in held)

    assemble = None
    for each in filter(is_news, usable):
        base = each.assembly.sources[0].part.base
        beneath = each if is_held(base, each.mark) else _with_key(usable, base)
        if beneath:
            assemble = beneath.assembly
            break
        message = f"{each.mark.name} lies on {str(base).rpartition('/')[2]}, which is not whole"
        rejected[each.mark] = Rejection(each.mark, "PublishInvalid", message)

    problem, newest = None, next(filter(is_news, known), None)
    if newest and newest.mark in rejected:
        problem = Problem("PublishInvalid", rejected[newest.mark].message)
    elif newest and newest.missing and now - newest.mark.until >= REPORT_AFTER_SECONDS:
        lacking = some_of(newest.missing, 4, "; ")
        problem = Problem("PublishIncomplete", f"{newest.mark.name} has no part from {lacking}")
    last = sorted(rejected.values(), key=lambda each: each.mark.order)[-8:]
    return Gathering(assemble, problem, last, bool(newest and newest.missing))


def _with_key(publications: list[_Publication], key: str | None) -> _Publication | None:
    return next((each for each in publications if each.mark.key == key), None)


def _publications(parts: Iterable[PartSource]) -> list[_Publication]:
    by_key = defaultdict(list)
    for each in parts:
        alone = not (grid.sizes_of(each.part.place) or each.part.problem)
        # An ended rank's part must not be joined with those of the ranks that came after it.
        if each.part.alive or alone:
            by_key[each.part.id if alone else each.part.key].append(each)
    return [_publication(sources) for sources in by_key.values()]


def _publication(sources: list[PartSource]) -> _Publication:
    # Of several copies, the first is sent, and the sending job's own needs no network.
    sources = sorted(sources, key=lambda each: (each.job is not None, each.pod, each.part.id))
    times, first = [each.part.at for each in sources], sources[0]
    fault = None
    for each in sources:
        ours, theirs = (grid.sizes_of(source.part.place) for source in (first, each))
        if ours != theirs:
            fault = (
                f"a rank in {first.pod} has the sizes {ours}, but one in {each.pod} has {theirs}"
            )
        elif each.part.adapter != first.part.adapter:
            fault = f"ranks in {first.pod} and {each.pod} differ in their adapter argument"
    for each in sources:
        if each.part.problem:
            fault = f"{grid.in_words(each.part.place)} (in {each.pod}) failed: {each.part.problem}"
    missing = [] if fault else grid.missing_from([each.part.place for each in sources])
    mark = Mark(first.part.key, min(times), max(times))
    return _Publication(Assembly(mark, sources), missing, fault)
