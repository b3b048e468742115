"""Gets a version from other jobs, and moves to another when one is dead, slow or wrong.

Chunks are dealt out over stripes, and each stripe has its own parents, nearest first.
"""

import http.client
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from weightsync.contract import JobAddress, Route, VersionInfo
from weightsync.errors import SyncError
from weightsync.torchjobs.relay.depot import Depot
from weightsync.torchjobs.relay.index import Index, parse_index
from weightsync.torchjobs.relay.stream import Frames, GoneError, request_for

log = logging.getLogger(__name__)
_SILENT_SECONDS = 3.0  # a live parent sends heartbeats
_STARVED_SECONDS = 15.0  # with only heartbeats, while there is another parent to ask
_TICK_SECONDS, _SLOW_SECONDS, _SLOW_SHARE = 0.5, 1.5, 4
_ROUNDS = 2  # over all parents with no progress


class _Stripe:
    def __init__(self, route: Route) -> None:
        self.parents, self.bytes = route.parents, 0
        # All below a slow parent notice it. The nearest moves first, which cures the rest.
        self.patience = _SLOW_SECONDS + _TICK_SECONDS * route.depth
        self.started = self.fed_at = self.kept_up_at = self.tick_at = time.monotonic()
        self.ended: float | None = None
        self.tick_bytes = 0

    def rate(self, now: float) -> float:
        return self.bytes / max((self.ended or now) - self.started, _TICK_SECONDS)


class _TooSlowError(Exception):
    pass


class Fetch:
    def __init__(
        self,
        info: VersionInfo,
        attempt: int,
        routes: Sequence[Route],
        deadline: float,
        stopped: threading.Event,
    ) -> None:
        self._info, self._attempt, self._routes = info, attempt, routes
        self._deadline, self._stopped, self._failed = deadline, stopped, False
        self._stripes: list[_Stripe] = []
        self.bytes = 0

    def index(self) -> Index:
        found: list[Index] = []

        def take(parent: JobAddress) -> None:
            with self._ask(stripe, parent, b"") as frames:
                found.append(parse_index(frames.index(), self._info))

        stripe = _Stripe(self._routes[0])
        self._from_any(stripe, take, lambda: not found)
        self.bytes += stripe.bytes
        return found[0]

    def chunks(self, depot: Depot, index: Index, numbers: Sequence[int]) -> None:
        self._stripes = [_Stripe(route) for route in self._routes]
        shares = stripes_of([span.size for span in index.layout.chunks], len(self._stripes))

        def fill(place: int) -> None:
            stripe, left = self._stripes[place], deque(n for n in numbers if shares[n] == place)

            def take(parent: JobAddress) -> None:
                with self._ask(stripe, parent, request_for(index, depot.needs([*left]))) as frames:
                    while left:
                        depot.put(left[0], frames.patch())
                        left.popleft()

            try:
                self._from_any(stripe, take, lambda: len(left))
            except BaseException:
                self._failed = True
                raise
            stripe.ended = time.monotonic()

        with ThreadPoolExecutor(len(self._stripes)) as pool:
            results = [pool.submit(fill, place) for place in range(len(self._stripes))]
        self.bytes += sum(stripe.bytes for stripe in self._stripes)
        for result in results:
            result.result()

    def _from_any(
        self, stripe: _Stripe, take: Callable[[JobAddress], None], left: Callable[[], int]
    ) -> None:
        parents, fruitless, cause = deque(stripe.parents), 0, "no job holds it"
        while (before := left()) and not self._failed:
            self._require_time()
            if fruitless >= _ROUNDS * len(parents):
                raise SyncError("TransferFailed", f"{self._info.name} did not arrive: {cause}")
            try:
                take(parents[0])
            except (GoneError, _TooSlowError, OSError, ValueError, http.client.HTTPException) as e:
                why = "it does not hold that version" if isinstance(e, GoneError) else str(e)
                cause = f"the job at {parents[0].url}: {why}"
                log.info("%s: leaving %s", self._info.name, cause)
                parents.rotate(-1)
                progressed = left() < before or isinstance(e, _TooSlowError)
                fruitless = 0 if progressed else fruitless + 1

    @contextmanager
    def _ask(self, stripe: _Stripe, parent: JobAddress, request: bytes) -> Iterator[Frames]:
        route = f"/relay/{self._info.stamp}/{self._attempt}"
        connection = http.client.HTTPConnection(
            urlsplit(parent.url).netloc, timeout=_SILENT_SECONDS
        )
        with closing(connection):
            connection.request("POST", route, request, parent.headers)
            with connection.getresponse() as reply:
                if reply.status != 200:
                    raise ValueError(f"it answers {reply.status}")
                stripe.fed_at = stripe.kept_up_at = time.monotonic()
                yield Frames(reply.fp.readinto1, lambda count: self._note(stripe, count))

    def _note(self, stripe: _Stripe, count: int) -> None:
        """The other stripe shows what this pod's own link can do."""
        now = time.monotonic()
        stripe.bytes += count
        stripe.fed_at = now if count else stripe.fed_at
        if (elapsed := now - stripe.tick_at) < _TICK_SECONDS * 0.9:
            return
        self._require_time()
        best = max((each.rate(now) for each in self._stripes if each is not stripe), default=0)
        if (stripe.bytes - stripe.tick_bytes) / elapsed >= best / _SLOW_SHARE:
            stripe.kept_up_at = now
        stripe.tick_at, stripe.tick_bytes = now, stripe.bytes
        slow = now - stripe.kept_up_at > stripe.patience or now - stripe.fed_at > _STARVED_SECONDS
        if self._failed or (slow and stripe.parents[1:]):
            raise _TooSlowError("it is too slow")

    def _require_time(self) -> None:
        if self._stopped.is_set() or time.monotonic() > self._deadline:
            raise SyncError(
                "TransferFailed", f"{self._info.name} did not arrive within the timeout"
            )


def stripes_of(sizes: Sequence[int], count: int) -> list[int]:
    """Each chunk goes to the stripe that has the fewest bytes so far."""
    totals, shares = [0] * count, []
    for size in sizes:
        shares.append(lightest := totals.index(min(totals)))
        totals[lightest] += size
    return shares
