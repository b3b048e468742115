"""Carries out a pass's orders, once status has recorded them."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from weightsync import units
from weightsync.contract import Briefing, RelayOrder
from weightsync.errors import SyncError
from weightsync.operator.fork_errands import check_copy, rescue
from weightsync.operator.groups import member_of
from weightsync.operator.kube import ApiError, Kube
from weightsync.operator.orders import Orders
from weightsync.operator.plan import Plan
from weightsync.operator.pods import Container, seed_patch
from weightsync.operator.seed import job_side
from weightsync.operator.session import Session
from weightsync.operator.snapshot import Helper, Snapshot

log = logging.getLogger(__name__)


def command(
    kube: Kube,
    session: Session,
    snapshot: Snapshot,
    plan: Plan,
    orders: Orders,
    briefing: Briefing | None,
) -> None:
    try:
        if briefing:  # first, so that no trainer takes a pod that is about to change for settled
            _brief(session, snapshot, briefing)
        _command_trainers_job(session, snapshot, plan, orders)
    finally:
        _command_relays(session, orders)
        hand_out_flags(kube, snapshot, plan)
        _keep_helpers(session, snapshot, plan, orders)
        _command_forks(kube, session, snapshot, orders)


def hand_out_flags(kube: Kube, snapshot: Snapshot, plan: Plan) -> None:
    for pod, flags in plan.seed_flags:
        try:
            kube.patch_pod(snapshot.resource.metadata.namespace, pod.name, seed_patch(pod, flags))
        except ApiError as error:
            log.info("Cannot give %s its flags: %s", pod.name, error)


def _brief(session: Session, snapshot: Snapshot, briefing: Briefing) -> None:
    """Peers hear first: the sending job's pod may end as soon as its trainer has heard."""

    def tell(peer: Container) -> None:
        state = snapshot.helpers.get(peer.key, Helper()).state
        if state and state.briefing != stamp and (client := session.helpers.client(peer.key)):
            try:
                client.brief(briefing)
            except SyncError as error:
                client.trouble = error.problem  # so that it does not hold up every pass

    stamp = briefing.stamp
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(tell, snapshot.job.peers))
    if snapshot.job.state and snapshot.job.state.briefing != stamp and session.keeper.client:
        session.keeper.client.brief(briefing)


def _command_trainers_job(session: Session, snapshot: Snapshot, plan: Plan, orders: Orders) -> None:
    state, client = snapshot.job.state, session.keeper.client
    if snapshot.job.trainer and orders.launch_port is not None:
        session.keeper.start(session.uid, snapshot.job.trainer, orders.launch_port)
    if not (state and client):
        return
    for update in orders.updates:
        client.update(update)
    for attempt in plan.drained:
        client.drained(attempt)
    for order in orders.form:
        session.expect_group(order)
        client.form(order)
    for group in plan.invite:
        session.invite(group.order)
    for group in plan.close:
        client.close(group.order.attempt)
    if state.source is None or state.source.order != plan.versions.source:
        client.follow(plan.versions.source)
    idle = not (state.assembling or snapshot.job.retiring or snapshot.deleting)
    if idle and snapshot.gathering.assemble:
        client.assemble(snapshot.gathering.assemble)


def _command_relays(session: Session, orders: Orders) -> None:
    def tell(order: RelayOrder) -> None:
        if client := session.helpers.client(order.member.key):
            try:
                client.relay(order)
            except SyncError as error:  # its children go round it
                log.info("Cannot order %s: %s", order.member.name, error)
                client.trouble = error.problem

    if orders.relays:
        with ThreadPoolExecutor(64) as pool:
            list(pool.map(tell, orders.relays))


def _keep_helpers(session: Session, snapshot: Snapshot, plan: Plan, orders: Orders) -> None:
    needed = plan.spare_helpers | {container.key for container in plan.helpers}
    # Status names seeds that this operator does not know of only after a restart.
    seeds = {lease.seed for lease in snapshot.resource.status.forks}
    session.helpers.dismiss(
        each.container
        for each in snapshot.replicas
        if each.container and each.pod.name in seeds and each.key not in needed
    )
    session.helpers.keep_only(needed)
    for container, port in orders.start_helpers:
        session.helpers.start(container, port)


def _command_forks(kube: Kube, session: Session, snapshot: Snapshot, orders: Orders) -> None:
    timeout = units.seconds(snapshot.resource.spec.timeout)
    expected = {order.id: order for order in orders.expect_forks}
    for replica in snapshot.replicas:
        if (fork := orders.forks.get(uid := replica.pod.uid)) is None:
            continue
        client, state = session.helpers.client(fork.seed), job_side(snapshot, replica, fork)
        try:
            if client and uid in expected:
                client.expect_fork(expected[uid])
            elif client and state and (fork.phase, state.phase) == ("Copying", "Asking"):
                client.allow_fork(uid)
        except SyncError as error:  # the next pass asks again, until the fork's time is up
            log.info("The seed of %s: %s", replica.pod.name, error)
        if fork.phase == "Checking" and replica.probe.facts:
            work = partial(check_copy, member_of(replica), fork, timeout)
            session.checks.start(uid, replica.key, work)
        # A container that is known not to serve may be waiting for a seed that will never call.
        elif fork.phase == "Abandoned" and replica.container and replica.probe.problem:
            session.rescues.start(uid, replica.key, partial(rescue, kube, replica.container))
