import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.models import free_port
from weightsync import podhttp
from weightsync.engines.vllm import Vllm
from weightsync.errors import SyncError


class Odd(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(b"x" * 5000)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Odd) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_proxy_in_the_environment_is_ignored(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)
    assert podhttp.call("GET", server.url, 5).status == 200


def test_a_redirect_is_not_followed(server):
    assert podhttp.call("GET", f"{server.url}/moved", 5).status == 302
    assert server.paths == ["/moved"]


def test_an_oversized_reply_is_dropped(server, monkeypatch):
    monkeypatch.setattr(podhttp, "_MAX_REPLY_BYTES", 1000)
    with pytest.raises(podhttp.NoAnswerError, match="does not end"):
        podhttp.call("GET", server.url, 5)


def test_a_closed_port_is_told_from_a_hang():
    with pytest.raises(podhttp.NoAnswerError, match="refused") as caught:
        podhttp.call("GET", f"http://127.0.0.1:{free_port()}", 5)
    assert caught.value.refused


def test_a_server_that_is_not_vllm_is_named(server):
    with pytest.raises(SyncError, match="did not answer as vLLM does"):
        Vllm(server.url).facts()
