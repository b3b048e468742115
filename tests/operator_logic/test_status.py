from dataclasses import replace

from tests.operator_logic.fleet import (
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
from weightsync.errors import Problem
from weightsync.operator.events import events_between
from weightsync.operator.resource import Status
from weightsync.operator.snapshot import JobView, Probe


def test_ready_means_that_every_replica_serves_the_target():
    assert Pass(snapshot([replica("a", A), replica("b")])).verdict == ("Reconciling", "Updating")
    result = Pass(snapshot([replica("a", A), replica("b", A)]))
    assert (result.verdict, result.status.current) == (("Ready", "Synced"), ref(A))


def test_ready_waits_for_the_pods_that_a_deployment_has_yet_to_make():
    owned = resource({"deployment": {"replicas": 2, "template": {}}})
    assert Pass(snapshot([replica("a", A)], of=owned)).message == "1 of 2 pods serve step-1"


def test_a_settled_fleet_keeps_its_status_even_while_a_new_operator_finds_the_job():
    pods = [replica("a", A)]
    first = Pass(snapshot(pods)).status
    later = snapshot(pods, of=resource(status=first), now=NOW + 99)
    assert Pass(later).status == first
    assert Pass(replace(later, job=JobView(TRAINER))).status == first


def test_a_changed_spec_is_not_ready_until_the_job_has_looked():
    pods = [replica("a", A)]
    edited = resource(status=Pass(snapshot(pods)).status, source={"path": "/other"})
    edited = edited.model_copy(
        update={"metadata": edited.metadata.model_copy(update={"generation": 2})}
    )
    assert Pass(snapshot(pods, of=edited)).verdict == ("Reconciling", "WaitingForVersion")
    edited = edited.model_copy(update={"spec": resource().spec})
    missing = snapshot(pods, of=edited, latest=None, problem=Problem("CheckpointMissing", "no"))
    assert Pass(missing).verdict == ("Reconciling", "CheckpointMissing")


def test_what_holds_a_pod_up_is_in_the_message():
    unheard = Probe(problem=Problem("EngineStarting", "refused"), silent_since=NOW - 30)
    assert (
        Pass(snapshot([replica("a", A, probe=unheard)])).message
        == "0 of 1 pods serve step-1; a: refused"
    )


def test_a_pin_that_does_not_exist_stalls_and_pods_keep_serving():
    pinned = resource(status=Status(target=ref(A)), version="step-9")
    result = Pass(
        snapshot(
            [replica("a", A)], of=pinned, latest=None, problem=Problem("VersionUnavailable", "no")
        )
    )
    assert (result.verdict, result.gates) == (("Stalled", "VersionUnavailable"), {"a": True})


def test_a_broken_newer_checkpoint_is_reported_beside_ready():
    result = Pass(
        snapshot([replica("a", A)], problem=Problem("CheckpointUnfinished", "step-2 is truncated"))
    )
    assert result.message == "1 of 1 pods serve step-1; but step-2 is truncated"
    assert result.status.condition("SourceReady").status == "False"


def test_a_selector_that_matches_nothing_stalls_only_after_a_grace():
    empty = snapshot([], problems=[Problem("NoPodsMatch", "nothing")])
    assert Pass(empty).verdict == ("Reconciling", "NoPodsMatch")
    assert Pass(replace(empty, now=NOW + 60)).verdict == ("Stalled", "NoPodsMatch")


def test_the_same_name_with_other_bytes_is_a_new_target():
    reused = replace(A, digest="sha256:c", stamp="c")
    pods, before = [replica("a", A)], Status(target=ref(A))
    result = Pass(snapshot(pods, [group(pods)], of=resource(status=before), latest=reused))
    assert (result.status.target, result.delivered) == (ref(reused, 2), {1: reused})
    assert [event.reason for event in events_between(before, result.status)] == ["SteppedBack"]


def test_lists_are_bounded_and_problems_come_first():
    broken = replica("z", probe=Probe(problem=Problem("EngineMisconfigured", "add the flag")))
    pods = [replica(f"p{index:02}", A) for index in range(40)]
    groups = [
        group([pod], attempt=n + 1, last=report(A, n + 50, **{pod.key: "Updated"}))
        for n, pod in enumerate(pods)
    ]
    result = Pass(snapshot([*pods, broken], groups, latest=B))
    assert (len(result.status.lagging), result.status.lagging[0].pod) == (20, "z")
    assert [update.attempt for update in result.status.history] == list(range(80, 90))
    warnings = [event.message for event in events_between(Status(), result.status) if event.warning]
    assert warnings == ["z: add the flag"]
    assert events_between(result.status, result.status) == []


def test_a_rollback_in_mid_update_is_not_ready_until_that_update_has_been_undone():
    pods = [replica("a", A)]
    result = Pass(snapshot(pods, [group(pods, "Updating")], of=resource(version=A.name)))
    assert (result.verdict, result.status.updated_replicas) == (("Reconciling", "Updating"), 0)
