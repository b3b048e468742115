"""Runs slow calls outside a pass, so that one stuck pod delays nothing else."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Value = TypeVar("_Value")


def in_background(work: Callable[[], _Value], when_done: Callable[[], None]) -> Future[_Value]:
    """A thread each, not a pool: calls that hang must not starve the rest, nor block an exit."""
    future: Future[_Value] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 - whoever reads the result gets it
            future.set_exception(error)
        when_done()

    threading.Thread(target=run, daemon=True).start()
    return future
