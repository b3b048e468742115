"""Keeps resources whose pods share an address, as on a host network, off each other's ports.

Status holds the leases. This is an index of them, and of ports found to be in other hands.
"""

import threading
import time
from collections.abc import Callable, Iterable

from weightsync.errors import SyncError
from weightsync.operator.resource import PortRange

_TAKEN_SECONDS = 120.0


class PortLedger:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._leases: dict[str, set[tuple[str, int]]] = {}  # by owner: addresses and ports
        self._taken: dict[tuple[str, int], float] = {}

    def hold(self, owner: str, ports: Iterable[tuple[str, int]]) -> None:
        """Replaces all that `owner` holds."""
        with self._lock:
            self._leases[owner] = set(ports)

    def release(self, owner: str) -> None:
        with self._lock:
            self._leases.pop(owner, None)

    def mark_taken(self, address: str, ports: Iterable[int]) -> None:
        with self._lock:
            self._taken |= {(address, port): self._clock() + _TAKEN_SECONDS for port in ports}

    def lease(self, owner: str, address: str, allowed: PortRange) -> int:
        """Adds a port to those that `owner` holds.

        It counts down, since torchrun takes 29500, the default range's first, and may start later.
        """
        with self._lock:
            self._taken = {
                key: until for key, until in self._taken.items() if until > self._clock()
            }
            used = set(self._taken).union(*self._leases.values())
            for port in range(allowed.last, allowed.first - 1, -1):
                if (address, port) not in used:
                    self._leases.setdefault(owner, set()).add((address, port))
                    return port
        message = (
            f"ports {allowed.first} to {allowed.last} at {address} are all in use: widen spec.ports"
        )
        raise SyncError("NoFreePort", message)
