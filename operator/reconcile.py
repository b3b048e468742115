"""One pass over one resource: gather, decide, record, and only then act."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime

from weightsync.errors import SyncError
from weightsync.operator import metrics
from weightsync.operator.absorb import absorb
from weightsync.operator.briefing import briefing_for
from weightsync.operator.commands import command, hand_out_flags
from weightsync.operator.events import Event, events_between
from weightsync.operator.kube import ApiError, Kube
from weightsync.operator.observe import observe
from weightsync.operator.orders import draw_up
from weightsync.operator.plan import Plan, decide
from weightsync.operator.pods import Marks, Pod, gate_patch, metadata_patch
from weightsync.operator.ports import PortLedger
from weightsync.operator.queue import Key
from weightsync.operator.resource import FINALIZER, READY_GATE, WeightSync
from weightsync.operator.seed import advance_forks
from weightsync.operator.session import Session
from weightsync.operator.snapshot import Snapshot
from weightsync.operator.status import next_status
from weightsync.operator.versions import choose_target
from weightsync.operator.workloads import keep_deployments

log = logging.getLogger(__name__)
_SETTLED_SECONDS, _UNSETTLED_SECONDS, _DRAINING_SECONDS = 15.0, 2.0, 0.25


class Reconciler:
    def __init__(self, kube: Kube, wake: Callable[[Key, float], None]) -> None:
        self._kube, self._wake = kube, wake
        self._ledger = PortLedger()
        self._sessions: dict[Key, Session] = {}

    def reconcile(self, key: Key) -> float | None:
        """Returns the seconds until the next pass, if nothing happens before."""
        try:
            return self._pass(key)
        except ApiError as error:
            if error.status == 409:  # something changed under this pass
                return 0.05
            log.warning("%s/%s: %s", *key, error)
        except SyncError as error:
            log.info("%s/%s: %s", *key, error)
        return _UNSETTLED_SECONDS

    def _pass(self, key: Key) -> float | None:
        if (resource := self._claim(key)) is None:
            self._forget(key)
            return None
        session = self._session(key, resource)
        deleting = resource.metadata.deletion_timestamp is not None
        problems = [] if deleting else keep_deployments(self._kube, resource)
        snapshot = absorb(observe(self._kube, session, resource, problems))
        forking = advance_forks(snapshot, choose_target(snapshot))
        snapshot = replace(snapshot, replicas=forking.replicas, forks=forking.forks)
        plan = decide(snapshot)
        idle = not (snapshot.groups or any(map(snapshot.is_relaying, snapshot.replicas)))
        if deleting and idle and (snapshot.job.state or snapshot.job.lost):
            self._finish(key, session, snapshot, plan)
            return None

        # Outcomes reach the pods first: the job forgets them once it gets its next command.
        self._mark(snapshot, plan.marks)
        session.notes, session.strikes = plan.notes, snapshot.strikes
        orders = draw_up(snapshot, plan, session, self._ledger)
        session.forks = orders.forks
        if orders.problem:
            snapshot = replace(snapshot, problems=[*snapshot.problems, orders.problem])
        status = next_status(
            snapshot,
            plan,
            orders.attempt,
            orders.job,
            orders.leases,
            orders.fork_leases,
            orders.relay_leases,
        )
        # Every new group or update changes status, so this precondition fences them all.
        if status != resource.status:
            self._kube.write_status(resource.metadata, status)
        metrics.record(key, resource.status, status)
        briefing = briefing_for(snapshot, plan, status)
        try:
            command(self._kube, session, snapshot, plan, orders, briefing)
        finally:
            events = events_between(resource.status, status) + _warnings(session, snapshot)
            for event in events + forking.events + self._evict(snapshot, plan):
                log.info("%s/%s: %s: %s", *key, event.reason, event.message)
                self._kube.post_event(resource.metadata, event)
        ready = status.condition("Ready")
        log.debug("%s/%s: %s", *key, ready and ready.message)
        if any(group.drain == "Asked" for group in snapshot.groups):
            return _DRAINING_SECONDS
        settled = ready and ready.status == "True" and not status.lagging
        return (
            _SETTLED_SECONDS
            if settled and not snapshot.gathering.incomplete
            else _UNSETTLED_SECONDS
        )

    def _claim(self, key: Key) -> WeightSync | None:
        """Reads the resource, and makes sure that it cannot go before we have cleaned up."""
        if (body := self._kube.get_resource(*key)) is None:
            return None
        resource = WeightSync.model_validate(body)
        metadata = resource.metadata
        if FINALIZER in metadata.finalizers:
            return resource
        if metadata.deletion_timestamp:
            return None
        return WeightSync.model_validate(
            self._kube.set_finalizers(metadata, [*metadata.finalizers, FINALIZER])
        )

    def _session(self, key: Key, resource: WeightSync) -> Session:
        if key in self._sessions and self._sessions[key].uid != resource.metadata.uid:
            self._forget(key)
        if key not in self._sessions:
            self._sessions[key] = Session(
                resource.metadata.uid,
                self._kube,
                self._ledger,
                lambda delay: self._wake(key, delay),
            )
        return self._sessions[key]

    def _forget(self, key: Key) -> None:
        if session := self._sessions.pop(key, None):
            session.keeper.stop()
            session.helpers.keep_only(())
            self._ledger.release(session.uid)
            metrics.forget(key)

    def _finish(self, key: Key, session: Session, snapshot: Snapshot, plan: Plan) -> None:
        """Pods keep their weights and their gates. A half-loaded one stays marked, and unready."""
        session.keeper.stop()
        containers = [*snapshot.job.peers, *(each.container for each in snapshot.replicas)]
        session.helpers.dismiss(e for e in containers if e and e.key in plan.spare_helpers)
        hand_out_flags(self._kube, snapshot, plan)
        marks = [
            (
                pod,
                each
                if each.record and not each.record.certain
                else Marks(None, each.gate, each.why),
            )
            for pod, each in plan.marks
        ]
        self._mark(snapshot, marks)
        metadata = snapshot.resource.metadata
        self._kube.set_finalizers(
            metadata, [each for each in metadata.finalizers if each != FINALIZER]
        )
        self._forget(key)

    def _mark(self, snapshot: Snapshot, marks: list[tuple[Pod, Marks]]) -> None:
        namespace = snapshot.resource.metadata.namespace
        with ThreadPoolExecutor(8) as pool:
            writes = [
                pool.submit(self._mark_pod, namespace, pod, each, snapshot.time)
                for pod, each in marks
            ]
        for write in writes:
            write.result()

    def _mark_pod(self, namespace: str, pod: Pod, marks: Marks, now: datetime) -> None:
        # Of the two writes, the gate opens last and closes first.
        patches = [(metadata_patch(pod, marks), False), (gate_patch(pod, marks, now), True)]
        try:
            for patch, of_status in patches if marks.gate else reversed(patches):
                if patch:
                    self._kube.patch_pod(namespace, pod.name, patch, status=of_status)
        except ApiError as error:
            if error.status != 404:
                raise

    def _evict(self, snapshot: Snapshot, plan: Plan) -> list[Event]:
        events = []
        for pod in (replica.pod for replica in plan.evict):
            try:
                self._kube.evict(snapshot.resource.metadata.namespace, pod.name, pod.uid)
            except ApiError as error:  # most often a disruption budget; the next pass asks again
                log.info("Cannot evict %s: %s", pod.name, error)
            else:
                events.append(
                    Event("Evicted", f"{pod.name}: its engine cannot recover", warning=True)
                )
        return events


def _warnings(session: Session, snapshot: Snapshot) -> list[Event]:
    """Things that do not stop a pod from being updated, said once for each container."""
    events = []
    known = {replica.key: replica for replica in snapshot.replicas if replica.probe.facts}
    for replica in (each for key, each in known.items() if key not in session.warned):
        name = replica.pod.name
        if not replica.pod.has_gate:
            message = (
                f"{name} lacks the readiness gate {READY_GATE}, so it takes traffic on any weights"
            )
            events.append(Event("MissingReadinessGate", message, warning=True))
        if replica.probe.facts and replica.probe.facts.warning:
            events.append(
                Event("UnknownRelease", f"{name}: {replica.probe.facts.warning}", warning=True)
            )
    session.warned = set(known)
    return events
