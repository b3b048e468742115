"""The job beside a seed lets through only what cannot harm it."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from hack.lab import wait_until
from tests.models import free_port
from weightsync import podhttp
from weightsync.contract import ForkOrder, Member
from weightsync.engines.sglang import Sglang
from weightsync.errors import SyncError
from weightsync.torchjobs.fork import OPEN, SEND

SEED = Member("seed", "seed", "http://127.0.0.1:1", 1, "the-key")


@pytest.fixture
def seeds_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(Sglang, "open_fork", lambda _, *given: calls.append(("open", *given)))
    monkeypatch.setattr(Sglang, "send_fork", lambda _, *given: calls.append(("send", *given)))
    monkeypatch.setattr(Sglang, "fingerprint", lambda *_: "print")
    return calls


def expect(job, peer="127.0.0.1", ports=None, timeout=30):
    order = ForkOrder("new", SEED, peer, ports or [free_port()], timeout)
    job.expect_fork(order)
    return order.ports[0]


def call(job, route, ports, **extra):
    body = {"ports": str(ports), "group_name": "pair", **extra}
    return podhttp.call("POST", job.address.url + route, 30, json=body).status


def test_the_two_calls_wait_for_the_operator_and_reach_the_seed_in_order(job, seeds_calls):
    port = expect(job)
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(call, job, OPEN, port, master_address="ignored")
        wait_until(lambda: job.state().fork.phase == "Asking", "the first call", 10)
        sending = pool.submit(call, job, SEND, port)
        with pytest.raises(TimeoutError):
            sending.result(0.2)
        assert seeds_calls == []
        job.allow_fork("new")
    assert (opening.result(), sending.result()) == (200, 200)
    assert seeds_calls == [(kind, "127.0.0.1", [port], "pair", 30) for kind in ("open", "send")]
    assert (job.state().fork.phase, job.state().fork.fingerprint) == ("Copied", "print")
    assert (call(job, OPEN, port), call(job, SEND, port), len(seeds_calls)) == (409, 409, 2)


def test_other_pods_other_ports_and_a_send_out_of_turn_are_refused(job, seeds_calls):
    assert call(job, OPEN, 1) == 409
    port = expect(job, peer="127.0.0.2")
    assert call(job, OPEN, port) == 409
    port = expect(job)
    assert [call(job, OPEN, ports) for ports in (f"{port},{port + 1}", port + 1, "")] == [409] * 3
    assert call(job, SEND, port) == 409
    assert (seeds_calls, job.state().fork.phase) == ([], "Waiting")


def test_a_seed_that_is_never_free_is_never_called(job, seeds_calls):
    assert call(job, OPEN, expect(job, timeout=0.1)) == 409
    assert (seeds_calls, job.state().fork.problem.reason) == ([], "ForkFailed")


def test_ports_that_would_kill_the_seed_are_reported_first(job):
    expect(job, ports=[free_port(), free_port()])
    assert "one port for each" in job.state().fork.problem.message
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        expect(job, ports=[squatter.getsockname()[1]])
    assert job.state().fork.problem.reason == "PortTaken"


def test_a_seed_takes_one_fork_at_a_time(job, seeds_calls):
    port = expect(job)
    with ThreadPoolExecutor() as pool:
        pool.submit(call, job, OPEN, port)
        wait_until(lambda: job.state().fork.phase == "Asking", "the first call", 10)
        job.allow_fork("new")
    with pytest.raises(SyncError, match="a fork is running"):
        expect(job)
