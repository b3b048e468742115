"""Who is relayed to, and from whom."""

import math
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.operator_logic.fleet import (
    NOW,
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
from weightsync.contract import JobAddress, JobState, RelayState, UpdateOrder, VersionInfo
from weightsync.errors import Problem
from weightsync.operator.fanout import Site, fan_out
from weightsync.operator.resource import RelayLease, Status
from weightsync.operator.snapshot import Helper, JobView

SOURCE, C = Site("source"), VersionInfo("step-3", "sha256:c", "c")
RELAY = {"podSelector": {"matchLabels": {"app": "x"}}, "transfer": {"mode": "Relay"}}


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30)), min_size=1, max_size=120))
def test_each_stripe_enters_each_zone_and_machine_once(places):
    sites = [Site(str(n), f"{zone}/{node}", f"z{zone}") for n, (zone, node) in enumerate(places)]
    paths, by_key = fan_out(sites, {SOURCE: ()}), {each.key: each for each in (*sites, SOURCE)}
    uploads = Counter()
    for stripe in range(2):
        edges = [(by_key[paths[each.key][stripe].parents[0]], each) for each in sites]
        for field in ("zone", "node"):
            entered = Counter(
                getattr(b, field) for a, b in edges if getattr(a, field) != getattr(b, field)
            )
            assert entered == dict.fromkeys((getattr(each, field) for each in sites), 1)
        uploads.update(parent.node for parent, child in edges if parent.node != child.node)
        for site in sites:  # every way up ends at the source
            path = paths[site.key][stripe]
            assert path.parents[-1] == "source"
            assert all(paths[each][stripe].depth < path.depth for each in path.parents[:-1])
    assert max(uploads.values()) <= 2  # stripes, which make one copy


@pytest.mark.parametrize("count", [2, 16, 1000])
def test_depth_is_logarithmic(count):
    paths = fan_out([Site(str(n)) for n in range(count)], {SOURCE: ()})
    assert max(each.depth for own in paths.values() for each in own) == math.ceil(math.log2(count))


def test_a_zone_that_holds_the_version_is_not_entered_again():
    takers = [Site(zone + str(n), zone + str(n), zone) for zone in "ab" for n in range(3)]
    paths = fan_out(takers, {Site(zone, zone, zone): () for zone in "ab"})
    assert all(path.parents[0][0] == key[0] for key, own in paths.items() for path in own)


def job(name, *held, **state):
    relay = RelayState(list(held), **state)
    return Helper(JobAddress(name, "uid", "token"), 1, JobState(1, 1, None, [], relay=relay))


def relayed(pods, jobs, *, status=None, strategy=None, trainer=True, groups=(), **options):
    of = resource(
        {**RELAY, "strategy": strategy or {}}, status, version=options.pop("version", "latest")
    )
    pods = [replace(each, rollout=of.spec.rollouts[0]) for each in pods]
    seen = snapshot(pods, groups, of=of, helpers=jobs, **options)
    gone = JobView(problem=Problem("TrainerNotRunning", "it has ended"), lost=True)
    present = replace(seen.job, address=JobAddress("source", "uid", "token"))
    return Pass(replace(seen, job=present if trainer else gone))


def parents(result):
    return {
        key: (wave.want.version, [[each.url for each in route.parents] for route in routes])
        for wave in result.plan.waves
        for key, routes in wave.routes.items()
    }


def test_a_joiner_is_fed_by_pods_that_need_only_a_delta():
    pods = [replica("new"), replica("a", A), replica("b", A)]
    result = relayed(pods, {"new": job("new"), "a": job("a", A), "b": job("b", A)}, latest=B)
    routes = parents(result)
    assert routes["a"] == (B, [["source"], ["b", "source"]])
    assert routes["b"] == (B, [["a", "source"], ["source"]])
    assert all(sorted(each[:2]) == ["a", "b"] for each in routes["new"][1])
    assert result.formed == []
    assert "token" not in {each.token for each in result.plan.waves[0].routes["a"][1].parents}


def test_a_delta_comes_from_whoever_has_its_base():
    result = relayed(
        [replica("a", A), replica("b", B)], {"a": job("a", A), "b": job("b", B)}, latest=B
    )
    assert parents(result) == {"a": (B, [["source", "b"]] * 2)}


def test_with_no_trainer_pods_feed_a_joiner_and_roll_back():
    pods, jobs = [replica("a", B), replica("new")], {"a": job("a", A, B), "new": job("new")}
    status = Status(target=ref(B, 2), current=ref(B, 2))
    assert parents(relayed(pods, jobs, status=status, trainer=False)) == {"new": (B, [["a"]] * 2)}
    back = relayed(pods, jobs, status=status, trainer=False, version="step-1")
    assert back.status.target == ref(A, 3)
    assert parents(back) == {"a": (A, [[], []]), "new": (A, [["a"]] * 2)}


def test_a_pin_that_nobody_holds_is_named():
    status = Status(target=ref(B, 2), current=ref(B, 2))
    result = relayed(
        [replica("a", B)], {"a": job("a", A, B)}, status=status, trainer=False, version="x"
    )
    assert result.verdict == ("Stalled", "VersionUnavailable")
    assert "no pod holds x; they hold step-2, step-1" in result.message


def test_a_pod_that_serves_the_target_stages_it_with_no_pause():
    result = relayed([replica("a", A)], {"a": job("a")}, status=Status(target=ref(A)))
    assert [(each.want.version, each.want.load) for each in result.plan.waves] == [(A, False)]
    assert (result.verdict, result.plan.ordered) == (("Ready", "Synced"), {})


def test_a_lagging_pod_stays_ready_until_a_newer_one_really_is():
    for ready, gates in ((False, [True, True]), (True, [False, True])):
        old, new = replica("old", A), replica("new", C)
        old = replace(old, pod=replace(old.pod, ready=True))
        new = replace(new, pod=replace(new.pod, ready=ready))
        status = Status(target=ref(C, 5))
        result = relayed([old, new], {}, status=status, strategy={"maxLag": 0}, latest=C)
        assert [*result.gates.values()] == gates


def test_whole_copies_wait_a_moment_for_jobs_that_are_starting():
    for since, ordered in ((NOW - 1, []), (NOW - 4, ["a"])):
        pods = [replica("a", waiting_since=since), replica("b")]
        assert [*parents(relayed(pods, {"a": job("a"), "b": Helper(port=1)}))] == ordered


def test_an_update_in_flight_finishes_and_its_version_is_kept():
    busy = job("a", running=UpdateOrder(5, 0, A, "Keep", 600))
    result = relayed([replica("a")], {"a": busy}, latest=B)
    assert (parents(result), result.status.lagging[0].phase) == ({}, "Updating")
    assert A.digest in result.plan.versions.source.keep


def test_a_group_closes_before_its_pods_are_relayed_to():
    pods = [replica("a", A)]
    result = relayed(pods, {"a": job("a")}, groups=[group(pods)], latest=B)
    assert (result.closed, result.delivered, parents(result)) == ([1], {}, {})


@pytest.mark.parametrize(
    ("helper", "label"),
    [
        (Helper(port=1), "step-1"),  # a restarted operator has yet to find it
        (job("a", A, running=UpdateOrder(9, 0, B, "Keep", 600)), "step-1"),
        (job("a", A, B, last=report(B, a="Updated")), "step-2"),
        (job("a", A, last=report(B, a="Untouched")), "step-1"),
        (job("a"), None),
        (Helper(problem=Problem("JobUnreachable", "")), None),
    ],
)
def test_a_pod_is_in_doubt_only_if_its_job_cannot_say_how_the_update_went(helper, label):
    status = Status(target=ref(B, 2), relays=[RelayLease(update=9, pods=["a"])])
    assert relayed([replica("a", A)], {"a": helper}, status=status, latest=B).labels == {"a": label}


def test_a_wave_enters_history_once_when_its_last_pod_ends():
    pods, done = [replica("a", A), replica("b", A)], replace(report(B, a="Updated"), bytes=5)
    jobs = {"a": job("a", B, last=done), "b": job("b", running=done.order)}
    assert relayed(pods, jobs, latest=B).status.history == []
    jobs["b"] = job("b", B, last=replace(report(B, b="Updated"), bytes=7))
    (entry,) = relayed(pods, jobs, latest=B).status.history
    assert (entry.pods, entry.bytes, entry.outcome) == (2, 12, "Updated")


@pytest.mark.parametrize(
    ("limit", "sequences", "gates"),
    [
        (None, [5, 1], [True, True]),
        (1, [5, 4, 3], [True, True, False]),
        (0, [5, 4], [True, False]),
        (1, [3, 2, 1], [True, True, False]),  # nobody keeps up with the target
    ],
)
def test_max_lag_decides_which_pods_are_ready(limit, sequences, gates):
    pods = [replica(str(n), C if each == 5 else A) for n, each in enumerate(sequences)]
    pods = [
        replace(p, record=replace(p.record, sequence=n))
        for p, n in zip(pods, sequences, strict=True)
    ]
    result = relayed(
        pods, {}, status=Status(target=ref(C, 5)), strategy={"maxLag": limit}, latest=C
    )
    assert [*result.gates.values()] == gates
