"""Calls an engine's routes, and turns whatever goes wrong into an error that names the route."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from weightsync import podhttp
from weightsync.errors import SyncError

QUICK = 10.0
MAX_WORLD_SIZE = 4096


def checked_api_key(text: str) -> str:
    """Drops the newline that `echo` leaves. The error never quotes the key."""
    key = text.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ValueError("the API key is empty, or is not one line of printable ASCII")
    return key


class Routes:
    def __init__(
        self, product: str, url: str, api_key: str | None, advice: Mapping[int, str]
    ) -> None:
        """`advice` says, by HTTP status, what is missing from the engine's setup."""
        self.url, self._product, self._advice = url, product, advice
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def require_up(self, path: str, timeout: float = QUICK) -> None:
        try:
            status = podhttp.call("GET", self.url + path, timeout, headers=self._headers).status
        except podhttp.NoAnswerError as error:
            raise SyncError("EngineStarting", f"{self.url} is not serving: {error}") from error
        if status >= 500:
            raise SyncError("EngineStarting", f"{self.url}{path} answers {status}")

    def request(
        self,
        method: str,
        path: str,
        timeout: float = QUICK,
        body: Any = None,
        *,
        may_lack: bool = False,
    ) -> podhttp.Reply:
        """Returns any reply that is not about the engine's setup. With `may_lack`, a 404 is not."""
        try:
            reply = podhttp.call(method, self.url + path, timeout, json=body, headers=self._headers)
        except podhttp.NoAnswerError as error:
            raise SyncError("EngineUnresponsive", f"{self.url}{path}: {error}") from error
        if (advice := self._advice.get(reply.status)) and not (may_lack and reply.status == 404):
            if reply.status == 401 and self._headers:
                advice = f"the key that was given is wrong: {advice}"
            elif reply.status == 404:
                advice += " (or is the engine another kind?)"
            raise SyncError(
                "EngineMisconfigured", f"{self.url}{path} answers {reply.status}: {advice}"
            )
        return reply

    def require_ok(
        self, method: str, path: str, timeout: float = QUICK, body: Any = None
    ) -> podhttp.Reply:
        return self.checked(path, self.request(method, path, timeout, body))

    def checked(self, path: str, reply: podhttp.Reply) -> podhttp.Reply:
        if reply.status != 200:
            detail = reply.body[:600].decode(errors="replace")
            raise SyncError("EngineError", f"{self.url}{path} answered {reply.status}: {detail}")
        return reply

    def call(self, method: str, path: str, timeout: float = QUICK, body: Any = None) -> Any:
        """Returns the JSON of a reply that reports success, in its status and in its body."""
        reply = self.require_ok(method, path, timeout, body)
        with self.expecting(path):
            content = reply.json()
            if content.get("success") is False:
                detail = content.get("message") or "it reports no success"
                raise SyncError("EngineError", f"{self.url}{path} failed: {detail}")
        return content

    def generate(self, path: str, timeout: float, body: Any) -> Any:
        reply = self.request("POST", path, timeout, body, may_lack=True)
        if reply.status in (400, 422):
            detail = reply.body[:600].decode(errors="replace")
            raise SyncError("InvalidArgument", f"{self._product} refuses the request: {detail}")
        with self.expecting(path):
            return self.checked(path, reply).json()

    @contextmanager
    def expecting(self, what: str) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            message = f"{self.url} did not answer as {self._product} does for {what}: {error!r}"
            raise SyncError("EngineError", message) from error
