"""Gives a plan's commands their attempt numbers and ports, which status records before they go."""

from dataclasses import dataclass, field

from weightsync import units
from weightsync.contract import GroupOrder, UpdateOrder
from weightsync.errors import Problem, SyncError
from weightsync.operator.groups import order_for
from weightsync.operator.job_keeper import JobKeeper
from weightsync.operator.plan import Plan
from weightsync.operator.ports import PortLedger
from weightsync.operator.resource import GroupLease, JobLease
from weightsync.operator.snapshot import Snapshot


@dataclass
class Orders:
    attempt: int
    job: JobLease | None = None
    leases: list[GroupLease] = field(default_factory=list)
    launch_port: int | None = None  # 0 looks for a job, and starts none
    form: list[GroupOrder] = field(default_factory=list)
    updates: list[UpdateOrder] = field(default_factory=list)
    problem: Problem | None = None


def draw_up(snapshot: Snapshot, plan: Plan, keeper: JobKeeper, ledger: PortLedger) -> Orders:
    resource, state, trainer = snapshot.resource, snapshot.job.state, snapshot.job.trainer
    records = [each.record.attempt for each in snapshot.replicas if each.record]
    orders = Orders(max(resource.status.attempt, state.attempt if state else 0, *records))
    if trainer is None:
        ledger.release(resource.metadata.uid)
        return orders

    timeout = units.seconds(resource.spec.timeout)
    for delivery in plan.deliver:
        orders.attempt += 1
        group, in_flight = (
            delivery.group.order.attempt,
            delivery.members[0].rollout.strategy.in_flight,
        )
        orders.updates.append(
            UpdateOrder(orders.attempt, group, delivery.version, in_flight, timeout)
        )
    running = [*(group.running for group in snapshot.groups if group.running), *orders.updates]
    updating = {order.group: order.attempt for order in running}
    orders.leases = [
        _lease(group.order, updating.get(group.order.attempt)) for group in snapshot.groups
    ]
    if state is None and not snapshot.job.lost:
        orders.leases = [*resource.status.groups]
    for group_state in snapshot.groups:
        if group_state.problem and group_state.problem.reason == "PortTaken":
            ledger.mark_taken(trainer.ip, group_state.order.port)

    recorded = resource.status.job
    port = keeper.port or (
        recorded.port if recorded and recorded.container == trainer.key else None
    )
    held = {lease.port for lease in orders.leases}
    ledger.hold(
        resource.metadata.uid,
        trainer.ip,
        held | {port} if port and not keeper.needs_launch else held,
    )
    try:
        if keeper.needs_launch:
            orders.launch_port = (
                0 if snapshot.deleting else ledger.lease(resource.metadata.uid, resource.spec.ports)
            )
            port = orders.launch_port or port
        for members in plan.form:
            leased = ledger.lease(resource.metadata.uid, resource.spec.ports)
            orders.attempt += 1
            orders.form.append(order_for(snapshot, members, orders.attempt, leased))
            orders.leases.append(_lease(orders.form[-1], None))
    except SyncError as error:
        orders.problem = error.problem
    orders.job = JobLease(pod=trainer.pod, container=trainer.key, port=port) if port else None
    return orders


def _lease(order: GroupOrder, update: int | None) -> GroupLease:
    return GroupLease(
        id=order.attempt, port=order.port, pods=[m.name for m in order.members], update=update
    )
