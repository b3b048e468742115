"""A job driven over HTTP, as the operator drives it."""

import dataclasses
import socket

import pytest

from hack.lab import wait_until
from tests.job.conftest import CONTAINER
from tests.models import copied, free_port, holds
from weightsync.contract import GroupOrder, Member, SourceOrder, UpdateOrder
from weightsync.engines.invite import invite
from weightsync.errors import SyncError
from weightsync.operator.job_client import JobClient, JobGoneError

pytestmark = pytest.mark.slow


def order_for(engine, attempt, port=None):
    members = [Member("engine", "engine", engine.url, 1)]
    return GroupOrder(
        attempt, "vllm", "127.0.0.1", port or free_port(), members, "aligned", 1 << 16, 20
    )


def reaches(job, phase):
    return wait_until(lambda: [g for g in job.state().groups if g.phase == phase], phase, 30)[0]


@pytest.mark.parametrize("wrong", [{"token": "guess"}, {"owner": "another resource"}])
def test_commands_need_the_token_and_the_owner(job, wrong):
    stranger = JobClient(CONTAINER, dataclasses.replace(job.identity, **wrong), lambda delay: None)
    for command in (stranger.state, stranger.stop):
        with pytest.raises(JobGoneError, match="401"):
            command()
    stranger.forget()
    assert "secret" not in repr(job.identity)


def test_an_update_runs_to_its_end_whatever_is_asked_meanwhile(job, start_double, models, tmp_path):
    engine = start_double()
    job.follow(SourceOrder(str(copied(models / "a", tmp_path / "step-1")), None, {}))
    job.form(order_for(engine, attempt=5))
    assert invite(reaches(job, "Listening").order) == {}
    reaches(job, "Ready")
    version = job.state().source.chosen
    with pytest.raises(SyncError, match="attempt 4 is out of date"):
        job.update(UpdateOrder(4, 5, version, "Keep", 30))

    engine.faults = {"finish_weight_update": 30.0}
    job.update(UpdateOrder(6, 5, version, "Keep", 30))
    for command in (
        job.stop,
        lambda: job.close(5),
        lambda: job.update(UpdateOrder(7, 5, version, "Keep", 30)),
    ):
        with pytest.raises(SyncError, match="[uU]pdat"):
            command()
    engine.thaw.set()
    assert reaches(job, "Ready").last.outcomes["engine"].result == "Updated"
    assert holds(engine, models / "a")

    job.close(5)
    wait_until(lambda: not job.state().groups, "the group to close", 30)
    assert engine.calls[-1] == "shutdown_weight_transfer_engine"


def test_a_taken_port_is_reported(job, start_double):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        job.form(order_for(start_double(), 1, squatter.getsockname()[1]))
        assert reaches(job, "Broken").problem.reason == "PortTaken"


def test_an_engine_is_in_one_group_at_a_time(job, start_double):
    engine = start_double()
    job.form(order_for(engine, 1))
    with pytest.raises(SyncError, match="in a group already"):
        job.form(order_for(engine, 2))
