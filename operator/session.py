"""What the operator keeps in memory about one resource. It can do without all of it."""

from collections.abc import Callable
from concurrent.futures import Future

from weightsync.contract import GroupOrder
from weightsync.engines.invite import invite
from weightsync.errors import Problem
from weightsync.operator.background import in_background
from weightsync.operator.fork_errands import Errands
from weightsync.operator.helpers import Helpers
from weightsync.operator.job_keeper import JobKeeper
from weightsync.operator.kube import Kube
from weightsync.operator.ports import PortLedger
from weightsync.operator.probes import Probes
from weightsync.operator.snapshot import Fork, Invitation, Notes, Strikes


class Session:
    def __init__(
        self, uid: str, kube: Kube, ledger: PortLedger, wake: Callable[[float], None]
    ) -> None:
        self.uid, self.wake = uid, wake
        self.keeper = JobKeeper(kube, ledger, wake)
        self.helpers = Helpers(uid, kube, ledger, wake)
        self.forks: dict[str, Fork] = {}
        self.checks, self.rescues = Errands(wake), Errands(wake)
        self.probes = Probes(wake)
        self.notes: dict[str, Notes] = {}
        self.strikes = Strikes()
        self.zones: dict[str, str] = {}  # by node
        self.warned: set[str] = set()  # containers whose warnings have been posted
        self._invitations: dict[int, Future[dict[str, Problem]] | None] = {}

    def expect_group(self, order: GroupOrder) -> None:
        self._invitations[order.attempt] = None

    def invite(self, order: GroupOrder) -> None:
        self._invitations[order.attempt] = in_background(
            lambda: invite(order), lambda: self.wake(0)
        )

    def invitations(self, groups: set[int] | None) -> dict[int, Invitation]:
        """Forgets groups that are gone, if the job has said which are left."""
        if groups is not None:
            self._invitations = {k: v for k, v in self._invitations.items() if k in groups}
        return {
            group: Invitation(sent is not None, sent.result() if sent and sent.done() else None)
            for group, sent in self._invitations.items()
        }
