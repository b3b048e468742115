"""HTTP to a pod, whose replies are not trusted."""

import json
import time
from dataclasses import dataclass
from typing import Any

import requests

_CONNECT_SECONDS = 5.0
_MAX_REPLY_BYTES = 64 << 20


class NoAnswerError(Exception):
    def __init__(self, message: str, *, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused  # nothing listens there, as opposed to a server that hangs


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


def base_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def call(method: str, url: str, timeout: float, **options: Any) -> Reply:
    """One request on a new connection, with no proxy, no redirect and a bounded reply."""
    deadline = time.monotonic() + timeout
    timeouts = (min(timeout, _CONNECT_SECONDS), timeout)
    body = bytearray()
    try:
        with requests.Session() as session:
            session.trust_env = False
            response = session.request(
                method, url, timeout=timeouts, allow_redirects=False, stream=True, **options
            )
            with response:
                for block in response.iter_content(1 << 16):
                    body += block
                    if len(body) > _MAX_REPLY_BYTES or time.monotonic() > deadline:
                        raise NoAnswerError("the reply does not end")
                return Reply(response.status_code, bytes(body))
    except requests.Timeout as error:
        raise NoAnswerError(f"no answer in {timeout:.0f} s") from error
    except requests.RequestException as error:
        cause: BaseException = error
        while deeper := cause.__cause__ or cause.__context__:
            cause = deeper
        refused = isinstance(cause, ConnectionRefusedError)
        raise NoAnswerError(
            getattr(cause, "strerror", None) or str(cause), refused=refused
        ) from error
