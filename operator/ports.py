"""Keeps resources whose trainers share an address, as on a host network, off each other's ports.

Status holds the leases. This is an index of them, and of ports found to be in other hands.
"""

import threading
import time
from collections.abc import Callable

from weightsync.errors import SyncError
from weightsync.operator.resource import PortRange

_TAKEN_SECONDS = 120.0


class PortLedger:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._leases: dict[str, tuple[str, set[int]]] = {}  # by owner: an address and its ports
        self._taken: dict[tuple[str, int], float] = {}

    def hold(self, owner: str, address: str, ports: set[int]) -> None:
        """Replaces all that `owner` holds."""
        with self._lock:
            self._leases[owner] = (address, set(ports))

    def release(self, owner: str) -> None:
        with self._lock:
            self._leases.pop(owner, None)

    def mark_taken(self, address: str, port: int) -> None:
        with self._lock:
            self._taken[address, port] = self._clock() + _TAKEN_SECONDS

    def lease(self, owner: str, allowed: PortRange) -> int:
        """Adds a port to those that `owner` holds.

        It counts down, since torchrun takes 29500, the default range's first, and may start later.
        """
        with self._lock:
            address, own = self._leases[owner]
            self._taken = {
                key: until for key, until in self._taken.items() if until > self._clock()
            }
            used = {port for at, ports in self._leases.values() if at == address for port in ports}
            for port in range(allowed.last, allowed.first - 1, -1):
                if port not in used and (address, port) not in self._taken:
                    own.add(port)
                    return port
        message = (
            f"ports {allowed.first} to {allowed.last} at {address} are all in use: widen spec.ports"
        )
        raise SyncError("NoFreePort", message)
