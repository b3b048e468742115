"""Ports, selectors, owned Deployments and the work queue."""

import threading

import pytest

from tests.operator_logic.fleet import resource
from weightsync.errors import SyncError
from weightsync.operator.pods import selects
from weightsync.operator.ports import PortLedger
from weightsync.operator.queue import WorkQueue
from weightsync.operator.resource import PortRange, Selector
from weightsync.operator.workloads import deployment_for

THREE_PORTS = PortRange(first=2000, last=2002)


def test_resources_on_one_address_never_share_a_port():
    ledger = PortLedger()
    ledger.mark_taken("node", [2001])
    places = (("a", "node"), ("b", "node"), ("c", "elsewhere"))
    assert [ledger.lease(*place, THREE_PORTS) for place in places] == [2002, 2000, 2002]
    with pytest.raises(SyncError, match="ports 2000 to 2002 at node are all in use"):
        ledger.lease("a", "node", THREE_PORTS)


def test_a_hundred_creations_and_deletions_leak_no_port():
    ledger = PortLedger()
    for owner in map(str, range(100)):
        assert [ledger.lease(owner, "node", THREE_PORTS) for _ in range(3)] == [2002, 2001, 2000]
        ledger.release(owner)


@pytest.mark.parametrize(
    ("operator", "values", "matches"),
    [("In", ["a"], "a"), ("NotIn", ["a"], "b-"), ("Exists", [], "ab"), ("DoesNotExist", [], "-")],
)
def test_match_expressions(operator, values, matches):
    selector = Selector(match_expressions=[{"key": "k", "operator": operator, "values": values}])
    pods = {"a": {"k": "a"}, "b": {"k": "b"}, "-": {}}
    assert "".join(name for name, labels in pods.items() if selects(selector, labels)) == matches


def test_an_owned_deployment_is_filled_in_without_overruling_its_template():
    engine = {"name": "vllm", "env": [{"name": "X", "value": "1"}], "readinessProbe": {"exec": {}}}
    template = {
        "metadata": {"labels": {"team": "rl"}},
        "spec": {"containers": [{"name": "proxy"}, engine]},
    }
    owner = resource({"deployment": {"template": template}, "container": "vllm", "port": 9000})
    spec = deployment_for(owner, "policy-serve", owner.spec.rollouts[0])["spec"]
    proxy, filled = spec["template"]["spec"]["containers"]
    assert "replicas" not in spec
    assert spec["template"]["metadata"]["labels"] == {
        "team": "rl",
        "weightsync.dev/name": "policy",
        "weightsync.dev/role": "serve",
    }
    assert spec["template"]["spec"]["readinessGates"] == [{"conditionType": "weightsync.dev/ready"}]
    assert [variable["name"] for variable in filled["env"]] == ["X", "VLLM_SERVER_DEV_MODE"]
    assert (proxy, filled["readinessProbe"]) == ({"name": "proxy"}, {"exec": {}})
    assert filled["startupProbe"]["httpGet"] == {"path": "/health", "port": 9000}


def test_events_during_a_pass_give_one_more_pass_and_hold_up_no_other_key():
    passes, release, finished = [], threading.Event(), threading.Semaphore(0)
    queue = WorkQueue()

    def work(key):
        passes.append(key[1])
        finished.release()
        if key[1] == "slow":
            release.wait()

    queue.start(work, workers=3)
    queue.add(("n", "slow"))
    assert finished.acquire(timeout=10)
    for name in ("slow", "slow", "slow", "other"):
        queue.add(("n", name))
    assert finished.acquire(timeout=10)
    assert (passes, queue.depth()) == (["slow", "other"], 1)
    release.set()
    assert finished.acquire(timeout=10)
    assert (passes, queue.depth()) == (["slow", "other", "slow"], 0)


def test_a_pass_that_raises_is_tried_again():
    outcomes, done = [RuntimeError("once")], threading.Event()

    def work(key):
        if outcomes:
            raise outcomes.pop()
        done.set()

    queue = WorkQueue()
    queue.start(work, workers=1)
    queue.add(("n", "k"))
    assert done.wait(10)
