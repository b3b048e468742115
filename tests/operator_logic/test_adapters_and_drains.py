"""What goes beneath an adapter, and engines that must be out of service for an update."""

from dataclasses import replace

import pytest

from tests.operator_logic.fleet import (
    FACTS,
    NOW,
    A,
    B,
    Pass,
    group,
    ref,
    replica,
    resource,
    snapshot,
)
from weightsync.contract import JobAddress, UpdateOrder, VersionInfo
from weightsync.engines.base import Pulse
from weightsync.errors import Problem
from weightsync.operator.groups import Want
from weightsync.operator.plan import DRAIN_SECONDS
from weightsync.operator.pods import Record
from weightsync.operator.resource import GroupLease, Status
from weightsync.operator.snapshot import Helper, JobView, Probe

LORA = VersionInfo("step-3", "sha256:c", "c", adapter=True)
SWIFT = resource({"engine": "swift", "podSelector": {"matchLabels": {"a": "b"}}}).spec.rollouts[0]


def holding(name, whole):
    record = Record(name, 1, whole.name, whole.digest, base=whole.digest)
    return replica(name, record=record, probe=Probe(FACTS, Pulse(False, whole.name)))


def with_adapter(pods, groups=(), base=None, held=(A, B, LORA), **changes):
    observed = snapshot(pods, groups, latest=LORA, held=held, **changes)
    source = replace(observed.job.state.source, bases={LORA.stamp: base} if base else {})
    job = replace(observed.job, state=replace(observed.job.state, source=source))
    return Pass(replace(observed, job=job))


def test_only_pods_that_lack_the_base_are_sent_it():
    pods = [holding("has", B), holding("behind", A), replica("late")]
    wants = with_adapter(pods, base=B).plan.wants
    assert wants == {"has": Want(LORA), "behind": Want(LORA, B), "late": Want(LORA, B)}


def test_with_no_whole_step_an_adapter_lies_on_the_last_whole_target_or_on_boot_weights():
    after_b = resource(status=Status(target=ref(B)))
    assert with_adapter([replica("late")], of=after_b).plan.wants == {"late": Want(LORA, B)}
    assert with_adapter([replica("late")]).plan.wants == {"late": Want(LORA)}


def test_an_adapter_is_never_put_on_another_base():
    after_b = resource(status=Status(target=ref(B)))
    gone = with_adapter([holding("pod", A)], held=[LORA], of=after_b)
    assert (gone.plan.wants, gone.verdict) == ({"pod": None}, ("Stalled", "VersionUnavailable"))
    overwritten = with_adapter([holding("pod", A)])
    assert overwritten.plan.wants == {"pod": None}
    assert "restart the pod" in overwritten.message


def test_an_adapter_for_vllm_waits_for_the_job_in_its_pod():
    pods = [replica("pod")]
    first = with_adapter(pods, [group(pods)])
    assert (first.delivered, [each.key for each in first.plan.helpers]) == ({}, ["pod"])
    helpers = {"pod": Helper(JobAddress("url", "owner", "token"))}
    assert with_adapter(pods, [group(pods)], helpers=helpers).delivered == {1: LORA}


def swift(name, **options):
    return replace(
        replica(name, A, probe=Probe(FACTS, Pulse(False, None)), **options), rollout=SWIFT
    )


@pytest.mark.parametrize(
    ("gate", "closed_for", "drained"),
    [(True, 9, []), (False, 0.1, []), (False, DRAIN_SECONDS, [7])],
)
def test_swift_is_loaded_only_once_its_gate_has_been_closed_for_a_while(gate, closed_for, drained):
    pod = swift("pod", closed_since=NOW - closed_for)
    pod = replace(pod, pod=replace(pod.pod, gate=gate))
    asking = group([pod], "Updating", running=UpdateOrder(7, 1, B, "Drain", 600), drain="Asked")
    result = Pass(snapshot([pod], [asking], latest=B))
    assert (result.gates, result.plan.drained) == ({"pod": False}, drained)


def test_swift_stays_out_if_the_job_is_lost_in_an_update():
    status = Status(groups=[GroupLease(id=1, port=29001, pods=["pod"], update=7)])
    result = Pass(snapshot([swift("pod")], of=resource(status=status), job=JobView(lost=True)))
    assert (result.gates, result.labels) == ({"pod": False}, {"pod": None})


def test_each_swift_server_hosts_a_group_of_its_own():
    assert Pass(snapshot([swift("a"), swift("b")], latest=B)).formed == [["a"], ["b"]]
    assert group([swift("a")]).order.host == swift("a").container.ip


@pytest.mark.parametrize("level", [1, 2])
def test_a_sleeping_engine_takes_nothing_and_is_loaded_again_if_it_dropped_its_weights(level):
    probe = Probe(FACTS, Pulse(True, A.name, level), Problem("EngineAsleep", "asleep"))
    asleep = Pass(snapshot([replica("pod", A, probe=probe)]))
    assert (asleep.gates, asleep.formed, asleep.plan.evict) == ({"pod": False}, [], [])
    (pod,) = asleep.snapshot.replicas
    awake = Pass(snapshot([replace(pod, probe=Probe(FACTS, Pulse(False, A.name)))]))
    assert (awake.gates["pod"], awake.plan.wants["pod"]) == (
        (True, None) if level == 1 else (False, Want(A))
    )
