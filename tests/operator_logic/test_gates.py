"""Promises 1 and 5: who may take traffic."""

from dataclasses import replace

import pytest

from tests.operator_logic.fleet import (
    FACTS,
    NOW,
    TRAINER,
    A,
    B,
    Pass,
    group,
    ref,
    replica,
    report,
    resource,
    snapshot,
)
from weightsync.contract import Outcome
from weightsync.engines.base import HALF_LOADED, Pulse
from weightsync.errors import Problem
from weightsync.operator.pods import Record
from weightsync.operator.resource import GroupLease, Status
from weightsync.operator.snapshot import JobView, Probe, Strikes

REFUSED = Problem("VersionRefused", "the version lacks k_proj")
FAILED = Outcome("Failed", problem=Problem("ChecksumMismatch", "other bytes"))


def test_before_any_version_pods_serve_their_boot_weights():
    assert Pass(snapshot([replica("p")], latest=None, held=())).gates == {"p": True}


def test_the_gate_waits_for_the_first_look_at_the_folder():
    assert Pass(snapshot([replica("p")], job=JobView(TRAINER))).gates == {"p": False}


def test_once_a_version_exists_only_updated_containers_take_traffic():
    restarted = replica("restarted", gate=True)
    stopped = replace(replica("stopped", A), container=None, record=None)
    result = Pass(snapshot([replica("old", A), replica("new"), restarted, stopped]))
    assert result.gates == {"old": True, "new": False, "restarted": False, "stopped": False}
    assert result.labels == {"old": "step-1", "new": None, "restarted": None, "stopped": None}


def test_the_first_version_closes_the_gate_unless_the_pod_is_about_to_be_paused():
    warm, cold = replica("warm", gate=True), replica("cold", gate=True)
    assert Pass(snapshot([warm, cold], [group([warm])])).gates == {"warm": None, "cold": False}


def test_a_first_version_that_is_refused_leaves_pods_serving_only_if_there_is_no_other():
    pod = replica("p", gate=False)
    observed = snapshot(
        [pod], [group([pod], last=report(B, p=Outcome("Refused", problem=REFUSED)))], latest=B
    )
    asked = Pass(observed)
    assert (asked.gates, asked.plan.versions.source.refused) == ({"p": False}, [B.stamp])

    def answered(earlier):
        source = replace(observed.source, order=asked.plan.versions.source, earlier=earlier)
        return Pass(
            replace(observed, job=JobView(TRAINER, replace(observed.job.state, source=source)))
        )

    assert (answered(A).gates, answered(A).delivered) == ({"p": False}, {1: A})
    assert (answered(None).gates, answered(None).delivered) == ({"p": True}, {})
    assert answered(None).verdict == ("Stalled", "VersionRefused")
    assert answered(None).message == "p: step-2: the version lacks k_proj"


def test_a_pin_that_cannot_be_found_opens_no_gate_and_closes_none():
    pods = [replica("new"), replica("serving", gate=True)]
    result = Pass(snapshot(pods, of=resource(version="step-01"), latest=None))
    assert result.gates == {"new": False, "serving": None}


def test_a_pod_that_no_rollout_selects_serves_until_it_restarts():
    kept, restarted = (
        replica("kept", A).pod,
        replace(replica("restarted", A).pod, record=Record("gone")),
    )
    result = Pass(snapshot([], strays=[kept, restarted]))
    assert (result.gates, result.labels["kept"]) == ({"kept": None, "restarted": False}, "step-1")


def test_the_gate_stays_open_through_an_update():
    pod = replica("p", A, probe=Probe(FACTS))
    assert Pass(snapshot([pod], [group([pod], "Updating")], latest=B)).gates == {"p": True}


def test_a_failed_update_closes_the_gate_and_takes_the_label():
    pods = [replica("good", A), replica("bad", A)]
    result = Pass(
        snapshot(pods, [group(pods, last=report(B, good="Updated", bad=FAILED))], latest=B)
    )
    assert result.gates == {"good": True, "bad": False}
    assert result.labels == {"good": "step-2", "bad": None}
    assert (result.status.updated_replicas, result.status.current) == (1, None)


@pytest.mark.parametrize(
    ("serving", "label", "reason"),
    [(None, HALF_LOADED, "UpdateInterrupted"), (A, "default", "WeightsReplaced")],
)
def test_the_engines_own_word_overrules_the_record(serving, label, reason):
    result = Pass(
        snapshot([replica("p", serving, probe=Probe(FACTS, Pulse(False, label)))], latest=None)
    )
    assert result.gates == {"p": False}
    assert result.status.lagging[0].reason == reason


def test_a_pause_that_is_not_ours_is_left_alone():
    assert Pass(snapshot([replica("p", A, probe=Probe(FACTS, Pulse(True, A.name)))])).gates == {
        "p": True
    }


@pytest.mark.parametrize(
    ("probe", "gate"),
    [
        (Probe(FACTS, Pulse(True, A.name)), False),
        (Probe(FACTS, None, Problem("EngineUnresponsive", ""), NOW), False),
        (Probe(FACTS, Pulse(False, B.name)), True),
    ],
)
def test_when_the_job_dies_in_an_update_the_engine_is_asked(probe, gate):
    status = Status(target=ref(B), groups=[GroupLease(id=1, port=1, pods=["p"], update=7)])
    lost = Pass(snapshot([replica("p", A)], of=resource(status=status), job=JobView(lost=True)))
    (doubted,) = lost.snapshot.replicas
    assert (doubted.certain, lost.labels) == (False, {"p": None})
    assert Pass(snapshot([replace(doubted, probe=probe)], latest=B)).gates == {"p": gate}


def test_an_old_success_does_not_undo_a_later_failure():
    pod = replica("p", record=Record("p", 9, failed=True))
    assert Pass(snapshot([pod], [group([pod], last=report(A, 9, p="Updated"))])).gates == {
        "p": False
    }


def test_a_late_pod_gets_what_the_others_serve_if_the_target_is_refused():
    late = replica("late", refusals={B.stamp: REFUSED})
    result = Pass(snapshot([replica("old", A), late], [group([late])], latest=B))
    assert (result.delivered, result.gates["late"]) == ({1: A}, False)


@pytest.mark.parametrize(
    ("failed", "silent_for", "recovery", "controlled", "evicted"),
    [
        (True, 61, "Evict", True, True),
        (True, 30, "Evict", True, False),
        (True, 61, "Manual", True, False),
        (True, 61, "Evict", False, False),
        (False, 999, "Evict", True, False),
    ],
)
def test_only_a_failed_engine_that_stays_silent_is_evicted(
    failed, silent_for, recovery, controlled, evicted
):
    silent = Probe(FACTS, None, Problem("EngineUnresponsive", "no answer"), NOW - silent_for)
    pod = replica("p", probe=silent, record=Record("p", 1, A.name, A.digest, failed=failed))
    pod = replace(
        pod,
        pod=replace(pod.pod, controlled=controlled),
        rollout=pod.rollout.model_copy(update={"recovery": recovery}),
    )
    assert bool(Pass(snapshot([pod])).plan.evict) == evicted


@pytest.mark.parametrize("failed", [True, False])
def test_an_engine_that_needs_a_restart_is_evicted_only_if_it_cannot_serve(failed):
    record = Record("p", 1, A.name, A.digest, failed=failed)
    pod = replica("p", A, problem=Problem("EngineNeedsRestart", "out of step"))
    result = Pass(snapshot([replace(pod, record=record)], latest=B))
    assert (bool(result.plan.evict), result.gates["p"]) == (failed, not failed)
    assert result.verdict == ("Stalled", "EngineNeedsRestart")


def test_a_version_that_keeps_failing_is_rested_while_pods_serve_the_last_one():
    pod, strikes = replica("p", A), Strikes()
    of = resource(status=Status(target=ref(B, 2), current=ref(A)))

    def after(failed_attempt, now):
        nonlocal pod, strikes
        warm = [group([pod], last=report(B, failed_attempt, p=FAILED))]
        result = Pass(snapshot([pod], warm, latest=B, of=of, strikes=strikes, now=now))
        (pod,), strikes = result.snapshot.replicas, result.snapshot.strikes
        return result

    for attempt, expected in ((10, B), (11, B), (12, A)):
        after(attempt, NOW)
        result = after(attempt, NOW + 10)
        assert result.delivered == {1: expected}
    assert (result.verdict[0], result.message) == (
        "Stalled",
        "step-2 failed to load 3 times: other bytes",
    )
    assert after(12, NOW + 61).delivered == {1: B}


@pytest.mark.parametrize(("silent_for", "evicted"), [(61, False), (400, True)])
def test_an_engine_that_is_dialling_a_lost_sender_is_out_but_gets_time_to_come_back(
    silent_for, evicted
):
    silent = Probe(FACTS, None, Problem("EngineUnresponsive", "no answer"), NOW - silent_for)
    result = Pass(snapshot([replica("p", A, probe=silent, alone=True)]))
    assert (result.gates, bool(result.plan.evict)) == ({"p": False}, evicted)
    assert result.verdict == ("Reconciling", "EngineUnresponsive")


def test_a_lost_update_is_not_blamed_on_the_pods_next_container():
    status = Status(target=ref(B), groups=[GroupLease(id=1, port=1, pods=["p"], update=7)])
    booting = replica("p", probe=Probe(None, None, Problem("EngineStarting", "refused"), NOW - 99))
    result = Pass(snapshot([booting], of=resource(status=status), job=JobView(lost=True)))
    assert (result.snapshot.replicas[0].record, result.plan.evict) == (None, [])


def test_a_pod_that_left_its_rollout_in_an_update_that_failed_loses_its_gate():
    pod = replica("p", A)
    left = snapshot([], [group([pod], "Broken", last=report(B, p=FAILED))], strays=[pod.pod])
    assert Pass(left).gates == {"p": False}


def test_boot_weights_go_out_of_service_once_an_earlier_step_can_be_had():
    observed = snapshot([replica("p", gate=True, refusals={B.stamp: REFUSED})], latest=B)
    state = replace(observed.job.state, source=replace(observed.source, earlier=A))
    assert Pass(observed).gates == {"p": None}
    assert Pass(replace(observed, job=JobView(TRAINER, state))).gates == {"p": False}
