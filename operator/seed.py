"""Decides which new pods fork from which running ones, and takes each fork a step further."""

import json
from dataclasses import dataclass, field, replace

from weightsync.contract import ForkState
from weightsync.operator.events import Event
from weightsync.operator.resource import VersionRef
from weightsync.operator.snapshot import Fork, Helper, Replica, Snapshot

NO_FLAGS = "{}"
_SEEK_SECONDS = 300.0  # for a seed that is busy; the init container waits twice as long
_PREPARE_SECONDS = 150.0
_BOOT_SECONDS = 1800.0
_ON_A_SEED = ("Preparing", "Offered", "Copying")


@dataclass
class Forking:
    forks: dict[str, Fork] = field(default_factory=dict)  # by pod UID
    replicas: list[Replica] = field(default_factory=list)  # with what forks have shown of them
    events: list[Event] = field(default_factory=list)


def advance_forks(snapshot: Snapshot, target: VersionRef | None) -> Forking:
    forking, changed = Forking(), {}
    taken = {fork.seed for fork in snapshot.forks.values() if fork.phase in _ON_A_SEED}
    for replica in snapshot.replicas:
        pod, fork = replica.pod, snapshot.forks.get(replica.pod.uid)
        if fork is None and pod.takes_seed and pod.seed_flags != NO_FLAGS:
            fork = Fork("Abandoned" if pod.seed_flags else "Seeking", snapshot.now)
        if fork is None:
            continue
        step = (
            _seek(snapshot, target, replica, fork, taken)
            if fork.phase == "Seeking"
            else _step(snapshot, replica, fork)
        )
        if isinstance(step, str):
            message = f"{pod.name} boots from its own weights, since its fork failed: {step}"
            forking.events.append(Event("ForkFailed", message, warning=True))
            step = None if fork.phase == "Preparing" else Fork("Abandoned", snapshot.now)
        if step and fork.phase == "Checking" == step.phase and _is_checked(snapshot, replica):
            changed[replica.key] = replace(replica, record=fork.record)
            name = fork.record.name if fork.record else ""
            forking.events.append(Event("Forked", f"{pod.name} has copied {name} from its seed"))
        elif step:
            forking.forks[pod.uid] = step
            taken |= {step.seed} if step.phase in _ON_A_SEED else set()
    # A seed whose twin vanished in mid-copy may wait for it, and generate nothing, for ever.
    stranded = {
        fork.seed
        for uid, fork in snapshot.forks.items()
        if fork.phase == "Copying" and (uid not in forking.forks or not forking.forks[uid].seed)
    }
    for each in snapshot.replicas:
        if each.key in stranded:
            changed[each.key] = replace(each, notes=replace(each.notes, alone=True))
    forking.replicas = [changed.get(each.key, each) for each in snapshot.replicas]
    return forking


def _seek(
    snapshot: Snapshot, target: VersionRef | None, replica: Replica, fork: Fork, taken: set[str]
) -> Fork | None:
    """None if there is no seed to wait for."""
    pod = replica.pod
    in_time = snapshot.now - fork.since < _SEEK_SECONDS and replica.container is None
    ipv4 = ":" not in (pod.ip or "")  # SGLang cannot form a fork's addresses from IPv6
    if not (replica.rollout.bootstrap == "Seed" and in_time and ipv4) or snapshot.deleting:
        return None
    build = pod.build(replica.rollout.container)
    possible = [
        each
        for each in snapshot.replicas
        if each.rollout.name == replica.rollout.name
        and each.certain
        and not (each.probe.problem or each.notes.problem or each.notes.alone)
        and (each.probe.facts is None or each.probe.facts.can_seed)
        and (each.serves(target) or (snapshot.job.state and not each.notes.refusals))
        and each.pod.build(each.rollout.container).matches(build)
    ]
    for each in possible:
        if each.serves(target) and each.probe.facts and each.key not in taken and pod.ip:
            return Fork("Preparing", snapshot.now, each.key)
    return fork if possible else None


def _step(snapshot: Snapshot, replica: Replica, fork: Fork) -> Fork | str | None:
    """The fork's next state, or why it failed. None if it is over."""
    serving = replica.probe.facts is not None
    if fork.phase == "Abandoned":
        rescue = snapshot.rescues.get(replica.pod.uid)
        return None if serving or (rescue and not rescue.problem) else fork
    if snapshot.deleting:
        return "the resource is being deleted"
    if fork.record and fork.record.container != replica.key:
        return "its container ended"
    if fork.phase == "Checking":
        check = snapshot.checks.get(replica.pod.uid)
        if check and check.problem:
            return check.problem.message
        return fork if snapshot.now - fork.since < _BOOT_SECONDS else "it never began to serve"

    seed = next((each for each in snapshot.replicas if each.key == fork.seed), None)
    helper, state = snapshot.helpers.get(fork.seed, Helper()), job_side(snapshot, replica, fork)
    if seed is None or not (seed.certain and seed.record):
        return "the seed was lost"
    if state and state.problem and state.problem.reason == "PortTaken":
        return replace(fork, ports=())
    if problem := helper.problem or (state and state.problem):
        return problem.message
    if fork.phase == "Preparing":
        if state:
            return replace(fork, phase="Offered", since=snapshot.now)
        return fork if snapshot.now - fork.since < _PREPARE_SECONDS else "the seed's job never ran"
    if state is None:
        return "the seed's job was lost"
    if state.phase == "Copied":
        return replace(fork, phase="Checking", since=snapshot.now, fingerprint=state.fingerprint)
    if fork.phase == "Offered" and serving:
        return "it ignored the flags that it was given"
    if (
        (fork.phase, state.phase) == ("Offered", "Asking")
        and replica.container
        and _is_idle(snapshot, seed)
    ):
        record = replace(seed.record, container=replica.key)
        return replace(fork, phase="Copying", since=snapshot.now, record=record)
    limit = state.order.timeout if fork.phase == "Copying" else _BOOT_SECONDS
    return fork if snapshot.now - fork.since < limit else "it took too long"


def _is_checked(snapshot: Snapshot, replica: Replica) -> bool:
    check = snapshot.checks.get(replica.pod.uid)
    return check is not None and check.container == replica.key and check.problem is None


def _is_idle(snapshot: Snapshot, seed: Replica) -> bool:
    group = snapshot.group_of.get(seed.key)
    forming = group is not None and group.phase in ("Starting", "Listening")
    return not (forming or snapshot.is_updating(seed))


def job_side(snapshot: Snapshot, replica: Replica, fork: Fork) -> ForkState | None:
    """What the seed's job says of this fork."""
    job = snapshot.helpers.get(fork.seed, Helper()).state
    state = job.fork if job else None
    ours = state and (state.order.id, tuple(state.order.ports)) == (replica.pod.uid, fork.ports)
    return state if ours else None


def seeds_in_use(snapshot: Snapshot) -> set[str]:
    return {fork.seed for fork in snapshot.forks.values() if fork.phase in _ON_A_SEED}


def held_back(snapshot: Snapshot) -> set[str]:
    """The keys of replicas that no update or group may touch now."""
    held = set()
    for replica in snapshot.replicas:
        if fork := snapshot.forks.get(replica.pod.uid):
            state = job_side(snapshot, replica, fork)
            asking = fork.phase == "Offered" and state is not None and state.phase == "Asking"
            held |= {replica.key, fork.seed} if asking or fork.phase == "Copying" else {replica.key}
    return held


def flags_for(snapshot: Snapshot, replica: Replica) -> str | None:
    """What the pod should find in its --config file. None while that is not known.

    The flags are withdrawn after the copy, so that a container which restarts boots normally.
    """
    fork = snapshot.forks.get(replica.pod.uid)
    if not replica.pod.takes_seed or (fork and fork.phase in ("Seeking", "Preparing")):
        return None
    if fork is None or fork.phase in ("Checking", "Abandoned"):
        return NO_FLAGS
    (seed,) = (each for each in snapshot.replicas if each.key == fork.seed)
    prefix = "remote-instance-weight-loader-"
    flags = {
        "load-format": "remote_instance",
        f"{prefix}seed-instance-ip": seed.pod.ip,
        f"{prefix}seed-instance-service-port": snapshot.helpers[fork.seed].port,
        f"{prefix}send-weights-group-ports": json.dumps(fork.ports),  # a list would be split up
    }
    return json.dumps(flags)
