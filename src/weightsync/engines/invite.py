"""Asks a group's engines to join it."""

import queue
import threading
import time
from contextlib import suppress

from weightsync.contract import GroupOrder, Member
from weightsync.engines import DRIVERS
from weightsync.errors import Problem, SyncError

# After one engine refuses, the others get this long to reach the sender before it goes away.
# An engine that dials a sender which is already gone stops generating for minutes.
_STRAGGLER_SECONDS = 3.0


def invite(group: GroupOrder) -> dict[str, Problem]:
    """Returns problems by member key. It does not wait for engines that a refusal has stranded."""
    answers: queue.SimpleQueue[tuple[Member, Problem | None]] = queue.SimpleQueue()

    def join(member: Member) -> None:
        try:
            DRIVERS[group.engine](member.url, member.api_key).join(group, member)
        except SyncError as error:
            answers.put((member, _explained(group, member, error.problem)))
        else:
            answers.put((member, None))

    for member in group.members:
        threading.Thread(target=join, args=(member,), daemon=True).start()
    problems: dict[str, Problem] = {}
    deadline = None
    with suppress(queue.Empty):
        for _ in group.members:
            member, problem = answers.get(timeout=deadline and max(0, deadline - time.monotonic()))
            if problem:
                problems[member.key] = problem
                deadline = deadline or time.monotonic() + _STRAGGLER_SECONDS
    return problems


def _explained(group: GroupOrder, member: Member, problem: Problem) -> Problem:
    if problem.reason == "EngineMisconfigured":
        return problem
    where = f"{group.host} port {group.port}"
    return Problem(
        "JoinFailed", f"{member.name} did not join the group at {where}: {problem.message}"
    )
