"""Tells the trainer how the fleet stands, for wait() and rollouts()."""

from weightsync import podhttp, units
from weightsync.contract import Briefing, VersionInfo
from weightsync.operator.plan import Plan
from weightsync.operator.pods import Record
from weightsync.operator.resource import Status, VersionRef
from weightsync.operator.snapshot import Replica, Snapshot
from weightsync.operator.versions import refusal_of
from weightsync.publishing import Fleet, FleetMember, Mark, Rejection


def briefing_for(snapshot: Snapshot, plan: Plan, status: Status) -> Briefing | None:
    """None while the sending job has not said what it holds: parts must then stay as they are."""
    if not (source := snapshot.source) or not (state := snapshot.job.state):
        return None
    spec, target, gathering = snapshot.resource.spec, plan.versions.target, snapshot.gathering
    loading = {key: order.version for key, order in snapshot.running.items()} | plan.ordered
    gates = {pod.uid: pod.gate if marks.gate is None else marks.gate for pod, marks in plan.marks}
    running = [each for each in snapshot.replicas if each.container]
    ready = [each for each in running if gates[each.pod.uid]]
    # A pod that is drained for an update will be back, and so counts.
    counted = [
        each for each in running if gates[each.pod.uid] or (each.key in loading and each.certain)
    ]

    def marks_of(version: VersionInfo | VersionRef | Record | None) -> list[Mark]:
        identity = version and (version.name, version.digest)
        return [e.mark for e in source.published if (e.info.name, e.info.digest) == identity]

    newest = marks_of(target)[-1] if marks_of(target) else None

    def reached_by(replica: Replica) -> Mark | None:
        if replica.serves(target) and replica.key not in loading:
            return newest
        # The same weights may have been published again since, or be about to be replaced.
        own = [each for each in marks_of(replica.record) if each != newest]
        coming = marks_of(loading[replica.key]) if replica.key in loading else own
        return _oldest([own[-1], coming[-1]]) if replica.certain and own and coming else None

    refusals = [refusal_of(plan.versions, each, plan.versions.offered) for each in counted]
    rejected = [
        Rejection(newest, problem.reason, f"{newest.name}: {problem.message}")
        for problem in (plan.versions.withheld, *refusals)
        if newest and problem
    ]
    needed = [each.mark for each in source.published if each.info in source.held]
    needed += [mark for version in loading.values() for mark in marks_of(version)]
    needed += [state.assembling] if state.assembling else []
    needed += [gathering.assemble.mark] if gathering.assemble else []
    verdict = status.condition("Ready")
    fleet = Fleet(
        ready=[_member(each, each.key in loading) for each in ready if each.probe.facts],
        summary=gathering.problem.message
        if gathering.problem and gathering.incomplete
        else (verdict.message if verdict else ""),
        timeout=units.seconds(spec.timeout),
        busy=bool(loading),
        served=_oldest([reached_by(each) for each in counted]),
        settled=_oldest([reached_by(each) for each in running]),
        target=newest,
        pinned=None if spec.suspend or spec.source.path else spec.pinned,
        held=_why_held(snapshot),
        rejected=gathering.rejected + rejected[:1],
    )
    return Briefing(sorted({mark.key for mark in needed}), fleet)


def _oldest(marks: list[Mark | None]) -> Mark | None:
    known = [each for each in marks if each]
    return min(known, key=lambda each: each.order) if known and None not in marks else None


def _why_held(snapshot: Snapshot) -> str | None:
    spec = snapshot.resource.spec
    if snapshot.deleting:
        return "the WeightSync is being deleted"
    if spec.source.path:
        return f"the WeightSync reads {spec.source.path}: remove source.path to use publish()"
    if spec.suspend:
        return "the WeightSync is suspended"
    return f"the WeightSync is pinned to {spec.pinned}" if spec.pinned else None


def _member(replica: Replica, updating: bool) -> FleetMember:
    assert replica.container
    record = replica.record or Record(replica.key)
    return FleetMember(
        pod=replica.pod.name,
        rollout=replica.rollout.name,
        engine=replica.rollout.engine,
        url=podhttp.base_url(replica.container.ip, replica.rollout.engine_port),
        version=record.name or None,
        digest=record.digest or None,
        adapter=record.adapter,
        attempt=record.attempt,
        updating=updating or (bool(record.name) and not record.certain),
        api_key=replica.api_key,
    )
