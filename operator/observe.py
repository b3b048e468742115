"""Gathers a snapshot: the pods, the job, and what the engines last said."""

import time
from collections.abc import Mapping
from dataclasses import replace

from weightsync import podhttp
from weightsync.engines import DRIVERS
from weightsync.errors import Problem, SyncError, some_of
from weightsync.operator.api_keys import api_key_of
from weightsync.operator.kube import ApiError, Kube
from weightsync.operator.pods import Container, Pod, read_pod, selects
from weightsync.operator.resource import NAME_LABEL, Rollout, WeightSync, Workload
from weightsync.operator.session import Session
from weightsync.operator.snapshot import Helper, JobView, Notes, Probe, Replica, Snapshot
from weightsync.operator.workloads import role_of, selector_of

_ZONE_LABEL = "topology.kubernetes.io/zone"


def observe(
    kube: Kube, session: Session, resource: WeightSync, problems: list[Problem]
) -> Snapshot:
    metadata = resource.metadata
    # Listed afresh: a watch can miss a deletion, and ports and ranks must not rest on that.
    pods = [
        read_pod(body)
        for body in kube.list_pods(metadata.namespace, f"{NAME_LABEL}={metadata.name}")
    ]
    staying = sorted((pod for pod in pods if not pod.leaving), key=lambda pod: pod.name)
    job = _observe_job(kube, session, resource, pods, staying)

    helpers = session.helpers.observe()
    checks = session.checks.finished(session.forks)
    for check in checks.values():  # it has given the engine a label
        session.probes.outdate(check.container)
    replicas: list[Replica] = []
    strays = staying
    for rollout in resource.spec.rollouts:
        selected = [pod for pod in strays if selects(selector_of(rollout), pod.labels)]
        members = {pod.uid: pod for pod in selected if rollout.container in (None, *pod.containers)}
        strays = [pod for pod in strays if pod.uid not in members]
        api_key = None
        try:
            api_key = api_key_of(kube, metadata, rollout)
        except SyncError as error:  # engines that need the key then refuse every call
            problems = [*problems, error.problem]
        replicas += [
            _replica(session, resource, job, helpers, pod, rollout, api_key)
            for pod in members.values()
        ]
        if problem := _selection_problem(kube, resource, rollout, selected):
            problems = [*problems, problem]
    session.probes.keep_only({replica.key for replica in replicas})
    nodes = {each.pod.node for each in replicas if each.rollout.relays and each.pod.node}
    session.zones = {
        node: session.zones[node] if node in session.zones else _zone_of(kube, node)
        for node in nodes
    }
    groups = {group.order.attempt for group in job.state.groups} if job.state else None
    return Snapshot(
        resource,
        time.time(),
        replicas,
        job,
        session.invitations(groups),
        problems,
        strays,
        session.strikes,
        helpers,
        session.forks,
        checks,
        session.rescues.finished(session.forks),
        session.zones,
    )


def _zone_of(kube: Kube, node: str) -> str:
    try:
        body = kube.get_node(node)
    except ApiError as error:  # a role of the user's own may leave nodes out
        if error.status != 403:
            raise
        return ""
    return str(body["metadata"].get("labels", {}).get(_ZONE_LABEL, "")) if body else ""


def _observe_job(
    kube: Kube, session: Session, resource: WeightSync, pods: list[Pod], staying: list[Pod]
) -> JobView:
    workload, recorded = resource.spec.trainer, resource.status.job
    selected = [pod for pod in staying if selects(selector_of(workload), pod.labels)]
    candidates = [each for pod in selected if (each := pod.container(workload.container))]
    candidates.sort(key=lambda each: recorded is None or each.key != recorded.container)
    running = {each.key for pod in pods for each in pod.containers.values() if each}
    job = session.keeper.observe(resource, next(iter(candidates), None), running)
    if job.trainer:
        session.helpers.forget(job.trainer.key)  # it may have been a peer until now
        peers = [each for each in candidates if each != job.trainer]
        return replace(job, peers=() if resource.spec.source.path else tuple(peers))
    idle = Problem(
        "TrainerNotRunning", f"no trainer pod is running{selected[0].hindrance if selected else ''}"
    )
    return replace(job, problem=_selection_problem(kube, resource, workload, selected) or idle)


def _replica(
    session: Session,
    resource: WeightSync,
    job: JobView,
    helpers: Mapping[str, Helper],
    pod: Pod,
    rollout: Rollout,
    api_key: str | None,
) -> Replica:
    container = pod.container(rollout.container)
    if container is None:
        idle = Problem("EngineStarting", f"its container is not running{pod.hindrance}")
        return Replica(pod, rollout, None, None, Probe(problem=idle))
    record = pod.record if pod.record and pod.record.container == container.key else None
    notes = session.notes.get(container.key, Notes())
    busy, has_news = _activity(resource, job, container, notes)
    helper = helpers.get(container.key, Helper())
    lease = next((each for each in resource.status.relays if pod.name in each.pods), None)
    busy, has_news = busy or helper.works_on(lease), has_news or lease is not None
    if busy or has_news:
        probe = session.probes.outdate(container.key)
    if not busy:
        engine = DRIVERS[rollout.engine](
            podhttp.base_url(container.ip, rollout.engine_port), api_key
        )
        probe = session.probes.read(container.key, engine, broadcast=not rollout.relays)
    return Replica(pod, rollout, container, record, probe, notes, api_key)


def _activity(
    resource: WeightSync, job: JobView, container: Container, notes: Notes
) -> tuple[bool, bool]:
    """Whether the job may be working on this engine, and whether it has since the last pass."""
    for group in job.state.groups if job.state else []:
        if any(member.key == container.key for member in group.order.members):
            has_news = group.last is not None and group.last.order.attempt > notes.last_report
            return group.phase in ("Starting", "Listening", "Updating"), has_news
    ordered = any(lease.update and container.pod in lease.pods for lease in resource.status.groups)
    return ordered and job.state is None and not job.lost, ordered


def _selection_problem(
    kube: Kube, resource: WeightSync, workload: Workload, selected: list[Pod]
) -> Problem | None:
    who = (
        f"rollout {workload.name}" if isinstance(workload, Rollout) else f"the {role_of(workload)}"
    )
    for pod in selected:
        if workload.container and workload.container not in pod.containers:
            has = ", ".join(pod.containers)
            return Problem(
                "InvalidSpec",
                f"{who} names container {workload.container}, but {pod.name} has {has}",
            )
    if selected or not (selector := workload.pod_selector):
        return None
    namespace, opt_in = resource.metadata.namespace, f"{NAME_LABEL}={resource.metadata.name}"
    try:
        query = ",".join(f"{key}={value}" for key, value in selector.match_labels.items())
        near = [read_pod(body) for body in kube.list_pods(namespace, query, limit=100)]
    except ApiError as error:
        if error.status != 400:
            raise
        return Problem("InvalidSpec", f"the podSelector of {who} is not valid: {error}")
    near = [pod for pod in near if selects(selector, pod.labels) and not pod.leaving]
    if outsiders := [
        pod.name for pod in near if pod.labels.get(NAME_LABEL) != resource.metadata.name
    ]:
        message = f"the podSelector of {who} matches {some_of(outsiders)}: add the label {opt_in}"
        return Problem("PodsNotOptedIn", message)
    what = "only pods of an earlier rollout" if near else f"no running pod in namespace {namespace}"
    return Problem("NoPodsMatch", f"the podSelector of {who} matches {what}")
