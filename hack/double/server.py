"""Serves a double over HTTP. `/double` reads its call log, and a body posted there sets faults."""

import contextlib
import json
import socket
import socketserver
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from .engine import Engine


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, engine: Engine, host: str, port: int):
        self.engine = engine
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        engine, route = self.server.engine, urlsplit(self.path).path.strip("/")
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if route == "double" and self.command == "POST":
            engine.faults = body
            if body.get("thaw"):
                engine.thaw.set()
        try:
            status, reply = 200, engine.calls if route == "double" else engine.handle(route, body)
        except Exception as error:  # noqa: BLE001 - vLLM answers 500 to whatever a worker raises
            absent = type(error) is LookupError
            status, reply = 404 if absent else 500, {"error": {"message": str(error)}}
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = _handle  # noqa: N815

    def log_message(self, *_):
        pass
