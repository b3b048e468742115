"""A job's HTTP routes. Each needs the job's token and its owner's UID, except those of a fork."""

import hmac
import json
import re
import socket
import socketserver
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from weightsync import contract
from weightsync.contract import (
    Assembly,
    Briefing,
    ForkOrder,
    GroupOrder,
    JobAddress,
    JobIdentity,
    JobState,
    Ranges,
    RelayOrder,
    SourceOrder,
    UpdateOrder,
)
from weightsync.errors import Problem, SyncError
from weightsync.manifest import TensorSpec
from weightsync.store import WORKERS
from weightsync.stored import StoredTensor
from weightsync.torchjobs import fork
from weightsync.torchjobs.inbox import Part
from weightsync.torchjobs.job import Job
from weightsync.torchjobs.relay import stream

_LONGEST_POLL_SECONDS = 60
_MAX_ADAPTER_BYTES, _MAX_FORK_BYTES = 64 << 30, 64 << 10


class JobServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128
    job: Job

    def __init__(self, identity: JobIdentity) -> None:
        self.identity = identity
        self.address_family = socket.AF_INET6 if ":" in identity.host else socket.AF_INET
        super().__init__((identity.host, identity.port), _Handler)


@dataclass(frozen=True)
class _Success:
    """A reply in SGLang's form."""

    success: bool = True
    message: str = ""


class _Handler(BaseHTTPRequestHandler):
    server: JobServer
    timeout = 30
    disable_nagle_algorithm = True

    def _handle(self) -> None:
        identity = self.server.identity
        given = f"{self.headers.get('Authorization')} {self.headers.get(contract.OWNER_HEADER)}"
        forking = self.command == "POST" and self.path in (fork.OPEN, fork.SEND)
        relaying = re.fullmatch(r"/relay/([0-9a-f]{64})/([0-9]{1,18})", self.path)
        own = JobAddress("", identity.owner, identity.token)
        token = own.for_peers().token if relaying else own.token
        if not forking and not hmac.compare_digest(
            given.encode(), f"Bearer {token} {identity.owner}".encode()
        ):
            self._reply(HTTPStatus.UNAUTHORIZED, Problem("CommandRefused", "wrong token or owner"))
            return
        try:
            route = f"{self.command} {self.path}"
            if relaying:
                request = self.rfile.read(self._length(stream.MAX_REQUEST_BYTES))
                frames = stream.answer(
                    self.server.job.holder, relaying[1], int(relaying[2]), request
                )
                self._send(HTTPStatus.OK, None, frames)
                return
            if asked := re.fullmatch(r"/parts/([\w-]+)/(.+)", self.path):
                self._serve_part(self.server.job.inbox.part(asked[1]), asked[2])
                return
            self._reply(HTTPStatus.OK, self._serve_fork() if forking else self._dispatch(route))
        except SyncError as error:
            self._reply(HTTPStatus.CONFLICT, error.problem)
        except ValueError as error:
            self._reply(HTTPStatus.BAD_REQUEST, Problem("CommandRefused", str(error)))

    do_GET = do_PUT = do_POST = do_DELETE = _handle  # noqa: N815

    def _length(self, limit: int) -> int:
        length = int(self.headers.get("Content-Length", 0))
        if not 0 <= length <= limit:
            raise ValueError(f"a body of {length} bytes is over the limit")
        return length

    def _serve_fork(self) -> _Success:
        body = self.rfile.read(self._length(_MAX_FORK_BYTES))
        if not (expected := self.server.job.fork):
            raise SyncError("CommandRefused", "no fork is expected")
        expected.handle(self.path, self.client_address[0], body)
        return _Success()

    def _serve_part(self, part: Part, what: str) -> None:
        def span(offset: int, length: int) -> StoredTensor:
            if not (part.file and 0 <= offset <= offset + length <= part.file.size):
                raise ValueError("the part has no such bytes")
            return StoredTensor.at(TensorSpec("", "uint8", (length,)), part.file, offset)

        if what == "table":
            self._send(HTTPStatus.OK, len(part.table), [part.table])
        elif what == "sha256":
            body = self.rfile.read(self._length(contract.MAX_MESSAGE_BYTES))
            spans = [span(*each) for each in contract.decode(Ranges, body).spans]
            with ThreadPoolExecutor(WORKERS) as pool:
                body = json.dumps([*pool.map(StoredTensor.sha256, spans)]).encode()
            self._send(HTTPStatus.OK, len(body), [body])
        elif asked := re.fullmatch(r"bytes\?offset=(\d+)&length=(\d+)", what):
            offset, length = map(int, asked.groups())
            self._send(HTTPStatus.OK, length, span(offset, length).blocks(0, length))
        else:
            raise ValueError("no such route")

    def _dispatch(self, route: str) -> JobState:
        job = self.server.job
        if route == "PUT /adapter":
            job.stage.receive(self.rfile, self._length(_MAX_ADAPTER_BYTES))
            return job.state()
        body = self.rfile.read(self._length(contract.MAX_MESSAGE_BYTES))
        if poll := re.fullmatch(r"GET /state\?after=(-?\d+)&wait=(\d+)", route):
            return job.state(int(poll[1]), min(int(poll[2]), _LONGEST_POLL_SECONDS))
        if route == "PUT /source":
            job.follow(contract.decode(SourceOrder, body))
        elif route == "PUT /briefing":
            job.inbox.brief(contract.decode(Briefing, body))
        elif route == "POST /assemblies":
            job.assemble(contract.decode(Assembly, body))
        elif route == "POST /groups":
            job.form(contract.decode(GroupOrder, body))
        elif route == "POST /updates":
            job.update(contract.decode(UpdateOrder, body))
        elif route == "POST /relays":
            job.relay(contract.decode(RelayOrder, body))
        elif update := re.fullmatch(r"POST /updates/(\d+)/drained", route):
            job.drained(int(update[1]))
        elif route.startswith("POST /adapter/"):
            job.stage.commit(route.removeprefix("POST /adapter/"))
        elif group := re.fullmatch(r"DELETE /groups/(\d+)", route):
            job.close(int(group[1]))
        elif route == "PUT /fork":
            job.expect_fork(contract.decode(ForkOrder, body))
        elif job.fork and route == f"POST /fork/{job.fork.state.order.id}":
            job.fork.allow()
        elif route == "POST /stop":
            job.stop()
        else:
            raise ValueError("no such route")
        return job.state()

    def _reply(self, status: HTTPStatus, message: JobState | Problem | _Success) -> None:
        body = contract.encode(message)
        self._send(status, len(body), [body])

    def _send(
        self, status: HTTPStatus, length: int | None, blocks: Iterable[bytes | memoryview]
    ) -> None:
        try:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            if length is not None:
                self.send_header("Content-Length", str(length))
            self.end_headers()
            for block in blocks:
                self.wfile.write(block)
        except OSError:  # the operator restarted during a long poll, or a peer moved on
            self.close_connection = True

    def log_message(self, format: str, *args: object) -> None:
        pass
