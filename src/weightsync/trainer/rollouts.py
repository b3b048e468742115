"""rollouts(): the replicas that a trainer can generate on."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, overload

from weightsync.engines import DRIVERS
from weightsync.engines.base import Engine, Generated, Prompt
from weightsync.errors import SyncError, WaitTimeoutError
from weightsync.publishing import FleetMember
from weightsync.trainer.link import Link, link

_REST_SECONDS = 1.0  # for a replica that has failed


@dataclass(frozen=True)
class Replica:
    pod: str
    rollout: str
    engine: str
    url: str
    version: str | None  # None on its boot weights
    digest: str | None
    adapter: str | None


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]
    finish_reason: str
    version: str | None
    pod: str


class Rollouts(Sequence[Replica]):
    """The replicas that were ready when it was made. `generate` uses those that are ready then."""

    def __init__(self, connection: Link, members: list[FleetMember]) -> None:
        self._link = connection
        self._replicas = [
            Replica(e.pod, e.rollout, e.engine, e.url, e.version, e.digest, e.adapter)
            for e in members
        ]

    def __len__(self) -> int:
        return len(self._replicas)

    @overload
    def __getitem__(self, index: int) -> Replica: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Replica]: ...
    def __getitem__(self, index: int | slice) -> Replica | Sequence[Replica]:
        return self._replicas[index]

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._replicas)

    def __repr__(self) -> str:
        return f"Rollouts({self._replicas!r})"

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int = 256,
        timeout: float = 600,
        **sampling: Any,
    ) -> list[Completion]:
        """One completion for each prompt, in order, and each made wholly by the version it names.

        A prompt is text or token ids. `sampling` goes to the engines as it is. The share of a
        replica that fails, or is updated meanwhile, is asked for again.
        """
        prompts = _checked(prompts, sampling)
        sampling = {"max_tokens": max_tokens, **sampling}
        deadline, done = time.monotonic() + timeout, dict[int, Completion]()
        resting: dict[str, float] = {}
        cause = "no replica is ready"
        while pending := [index for index in range(len(prompts)) if index not in done]:
            if (left := deadline - time.monotonic()) <= 0:
                message = f"{len(pending)} prompts have no answer after {timeout:g} s: {cause}"
                raise WaitTimeoutError("NotServed", message)
            members = [
                each for each in self._ready() if resting.get(each.pod, 0) < time.monotonic()
            ]
            # A replica that has failed gets another chance only if no other is left.
            members = [each for each in members if each.pod not in resting] or members
            if not (members := members[: len(pending)]):
                time.sleep(0.05)
                continue
            shares = [pending[number :: len(members)] for number in range(len(members))]
            with ThreadPoolExecutor(len(members)) as pool:
                asked = [
                    pool.submit(self._ask, member, [prompts[i] for i in share], sampling, left)
                    for member, share in zip(members, shares, strict=True)
                ]
            for member, share, answer in zip(members, shares, asked, strict=True):
                try:
                    done |= dict(zip(share, answer.result(), strict=True))
                except SyncError as error:
                    if error.problem.reason == "InvalidArgument":
                        raise
                    cause = f"{member.pod}: {error}"
                    if error.problem.reason == "UpdateInterrupted":
                        time.sleep(0.05)
                    else:
                        resting[member.pod] = time.monotonic() + _REST_SECONDS
        return [done[index] for index in range(len(prompts))]

    def _ready(self) -> list[FleetMember]:
        """As last heard: engines go on serving while the job or the operator is away."""
        fleet = self._link.last_fleet
        return [each for each in fleet.ready if not each.updating] if fleet else []

    def _ask(
        self, member: FleetMember, prompts: list[Prompt], sampling: dict[str, Any], timeout: float
    ) -> list[Completion]:
        engine = DRIVERS[member.engine](member.url, member.api_key)
        self._require_unchanged(member, engine)
        answers = self._while_ready(
            member, lambda: engine.generate(prompts, sampling, member.adapter, timeout)
        )
        self._require_unchanged(member, engine)
        if any(each.finish_reason == "abort" for each in answers):
            raise SyncError("UpdateInterrupted", "it aborted a request")
        if len(answers) != len(prompts):
            raise SyncError("EngineError", f"it gave {len(answers)} answers for {len(prompts)}")
        return [
            Completion(e.text, e.tokens, e.finish_reason, member.version, member.pod)
            for e in answers
        ]

    def _while_ready(
        self, member: FleetMember, work: Callable[[], list[Generated]]
    ) -> list[Generated]:
        """A pod that is deleted or cut off may never close its connections."""
        result: Future[list[Generated]] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except Exception as error:  # noqa: BLE001 - the caller raises it
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not wait([result], 0.25).done:
            fleet = self._link.last_fleet
            if not (fleet and any(each.url == member.url for each in fleet.ready)):
                raise SyncError("EngineUnresponsive", "it is no longer ready")
        return result.result()

    def _require_unchanged(self, member: FleetMember, engine: Engine) -> None:
        """The operator announces an update before it begins, and the engine's label confirms it."""
        pulse = engine.pulse() if engine.can_pause else None
        relabelled = pulse and member.version and pulse.label not in (None, member.version)
        if relabelled or (pulse and (pulse.paused or pulse.torn)) or member not in self._ready():
            raise SyncError("UpdateInterrupted", "it was updated while it generated")


def _checked(prompts: Any, sampling: dict[str, Any]) -> list[Prompt]:
    if isinstance(prompts, str) or sampling.get("n", 1) != 1 or sampling.get("stream"):
        message = "give a list of prompts, with a prompt once for each completion, and no stream"
        raise SyncError("InvalidArgument", message)
    if "max_new_tokens" in sampling:  # vLLM would ignore it
        raise SyncError("InvalidArgument", "give max_tokens in place of max_new_tokens")
    listed = [each.tolist() if hasattr(each, "tolist") else each for each in prompts]
    texts = all(isinstance(each, str) for each in listed)
    ids = all(isinstance(e, list | tuple) and all(type(n) is int for n in e) for e in listed)
    if not (texts or ids) or not all(listed):
        message = "the prompts must all be text, or all be lists of token ids, and none empty"
        raise SyncError("InvalidArgument", message)
    return listed


def rollouts(timeout: float = 60) -> Rollouts:
    """The ready replicas, which may be none. Waits up to `timeout` seconds to hear of them."""
    connection = link()
    fleet = connection.await_fleet(lambda: connection.fleet, timeout, "the replicas are unknown")
    return Rollouts(connection, fleet.ready)
