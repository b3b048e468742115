"""Gives a plan's commands their attempt numbers and ports, which status records before they go."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from weightsync import units
from weightsync.contract import ForkOrder, GroupOrder, RelayOrder, UpdateOrder
from weightsync.errors import Problem, SyncError
from weightsync.operator.groups import Want, host_of, member_of, order_for
from weightsync.operator.plan import Plan
from weightsync.operator.pods import Container
from weightsync.operator.ports import PortLedger
from weightsync.operator.relay import orders_for
from weightsync.operator.resource import ForkLease, GroupLease, JobLease, RelayLease
from weightsync.operator.seed import job_side, seeds_in_use
from weightsync.operator.session import Session
from weightsync.operator.snapshot import Fork, Replica, Snapshot

_Lease = Callable[[str], int]  # from an address to a port there


@dataclass
class Orders:
    attempt: int
    forks: dict[str, Fork]  # with their ports
    job: JobLease | None = None
    leases: list[GroupLease] = field(default_factory=list)
    fork_leases: list[ForkLease] = field(default_factory=list)
    launch_port: int | None = None  # 0 looks for a job, and starts none
    form: list[GroupOrder] = field(default_factory=list)
    updates: list[UpdateOrder] = field(default_factory=list)
    relays: list[RelayOrder] = field(default_factory=list)
    relay_leases: list[RelayLease] = field(default_factory=list)
    start_helpers: list[tuple[Container, int]] = field(default_factory=list)
    expect_forks: list[ForkOrder] = field(default_factory=list)
    problem: Problem | None = None


def draw_up(snapshot: Snapshot, plan: Plan, session: Session, ledger: PortLedger) -> Orders:
    resource, state, keeper = snapshot.resource, snapshot.job.state, session.keeper
    records = [each.record.attempt for each in snapshot.replicas if each.record]
    records += [each.state.attempt for each in snapshot.helpers.values() if each.state]
    attempt = max(resource.status.attempt, state.attempt if state else 0, *records)
    orders = Orders(attempt, dict(snapshot.forks))
    for delivery in plan.deliver:
        orders.attempt += 1
        update = _update_order(snapshot, plan, delivery.want, delivery.members, orders.attempt)
        orders.updates.append(
            replace(update, group=delivery.group.order.attempt, stagers=delivery.stagers)
        )
    _add_waves(snapshot, plan, orders)
    running = [*(group.running for group in snapshot.groups if group.running), *orders.updates]
    updating = {order.group: order for order in running}
    orders.leases = [
        _lease(each.order, updating.get(each.order.attempt)) for each in snapshot.groups
    ]
    if snapshot.job.trainer and state is None and not snapshot.job.lost:
        orders.leases = [*resource.status.groups]
    if trainer := snapshot.job.trainer:
        recorded = resource.status.job
        port = keeper.port or (recorded and recorded.container == trainer.key and recorded.port)
        orders.job = JobLease(pod=trainer.pod, container=trainer.key, port=port) if port else None

    _note_taken_ports(snapshot, ledger)
    ledger.hold(session.uid, _ports_held(snapshot, orders, has_job=not keeper.needs_launch))

    def lease(address: str) -> int:
        return ledger.lease(session.uid, address, resource.spec.ports)

    try:
        if trainer and keeper.needs_launch:
            orders.launch_port = port = 0 if snapshot.deleting else lease(trainer.ip)
            if port:
                orders.job = JobLease(pod=trainer.pod, container=trainer.key, port=port)
        for members in plan.form:
            leased = lease(host_of(snapshot, members))
            orders.attempt += 1
            orders.form.append(order_for(snapshot, members, orders.attempt, leased))
            orders.leases.append(_lease(orders.form[-1], None))
        for container in plan.helpers:
            if session.helpers.needs_launch(container.key):
                orders.start_helpers.append((container, lease(container.ip)))
        _add_forks(snapshot, orders, lease)
    except SyncError as error:
        orders.problem = error.problem
    return orders


def _update_order(
    snapshot: Snapshot, plan: Plan, want: Want, members: list[Replica], attempt: int
) -> UpdateOrder:
    names = {each.record.adapter for each in members if each.record and each.record.adapter}
    target, records = plan.versions.target, [e.record for e in snapshot.replicas if e.record]
    sequences = [e.sequence for e in (target, *records) if e and e.digest == want.version.digest]
    return UpdateOrder(
        attempt=attempt,
        group=0,
        version=want.version,
        in_flight=members[0].rollout.in_flight,
        timeout=units.seconds(snapshot.resource.spec.timeout),
        base=want.base,
        adapter_name=want.version.adapter_name or snapshot.resource.adapter_name,
        old_adapter_names=sorted(names),
        sequence=max(sequences, default=0),
    )


def _add_waves(snapshot: Snapshot, plan: Plan, orders: Orders) -> None:
    updates = {
        e.pod.name: snapshot.running.get(e.key)
        for e in snapshot.replicas
        if snapshot.is_relaying(e)
    }
    for wave in plan.waves:
        orders.attempt += 1
        update = _update_order(snapshot, plan, wave.want, wave.members, orders.attempt)
        orders.relays += orders_for(snapshot, plan.versions, wave, update)
        updates |= {each.pod.name: update for each in wave.members if wave.want.load}
    pods: dict[tuple[int, bool | None], list[str]] = {}
    for pod, order in sorted(updates.items()):
        if order:
            pods.setdefault((order.attempt, None if order.whole else True), []).append(pod)
        else:  # its job has not been found again yet
            lease = snapshot.relay_leases[pod]
            pods.setdefault((lease.update, lease.adapter_only), []).append(pod)
    orders.relay_leases = [
        RelayLease(update=attempt, pods=names, adapter_only=adapter_only)
        for (attempt, adapter_only), names in pods.items()
    ]


def _add_forks(snapshot: Snapshot, orders: Orders, lease: _Lease) -> None:
    in_use = seeds_in_use(snapshot)
    seeds = {each.key: each for each in snapshot.replicas if each.key in in_use}
    for replica in snapshot.replicas:
        uid, fork = replica.pod.uid, snapshot.forks.get(replica.pod.uid)
        if not (fork and fork.phase != "Checking" and (seed := seeds.get(fork.seed))):
            continue
        if fork.phase == "Preparing" and seed.probe.facts and seed.pod.ip and replica.pod.ip:
            ports = fork.ports or tuple(
                lease(seed.pod.ip) for _ in range(seed.probe.facts.world_size)
            )
            orders.forks[uid] = fork = replace(fork, ports=ports)
            if job_side(snapshot, replica, fork) is None:
                timeout = units.seconds(snapshot.resource.spec.timeout)
                order = ForkOrder(uid, member_of(seed), replica.pod.ip, [*ports], timeout)
                orders.expect_forks.append(order)
        orders.fork_leases.append(
            ForkLease(pod=replica.pod.name, seed=seed.pod.name, ports=[*fork.ports])
        )


def _note_taken_ports(snapshot: Snapshot, ledger: PortLedger) -> None:
    for group in snapshot.groups:
        if group.problem and group.problem.reason == "PortTaken":
            ledger.mark_taken(group.order.host, [group.order.port])
    for replica in snapshot.replicas:
        helper = snapshot.helpers.get(replica.key)
        fork = helper.state.fork if helper and helper.state else None
        if fork and fork.problem and fork.problem.reason == "PortTaken" and replica.pod.ip:
            ledger.mark_taken(replica.pod.ip, fork.order.ports)


def _ports_held(snapshot: Snapshot, orders: Orders, *, has_job: bool) -> Iterator[tuple[str, int]]:
    yield from ((group.order.host, group.order.port) for group in snapshot.groups)
    if trainer := snapshot.job.trainer:
        if snapshot.job.state is None:
            yield from ((trainer.ip, lease.port) for lease in orders.leases)
        if orders.job and has_job:
            yield trainer.ip, orders.job.port
    addresses = {each.key: each.container.ip for each in snapshot.replicas if each.container}
    addresses |= {each.key: each.ip for each in snapshot.job.peers}
    ports = [(key, helper.port) for key, helper in snapshot.helpers.items()]
    ports += [(fork.seed, port) for fork in snapshot.forks.values() for port in fork.ports]
    yield from ((addresses[key], port) for key, port in ports if key in addresses)


def _lease(order: GroupOrder, update: UpdateOrder | None) -> GroupLease:
    return GroupLease(
        id=order.attempt,
        port=order.port,
        pods=[member.name for member in order.members],
        update=update.attempt if update else None,
        adapter_only=True if update and not update.whole else None,
    )
