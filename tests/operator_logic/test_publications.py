"""Which parts make a version, and what the trainer is told of the fleet."""

from dataclasses import replace

import pytest

from tests.operator_logic.fleet import NOW, TRAINER, A, B, Pass, group, ref, replica, resource
from weightsync.contract import (
    JobAddress,
    JobState,
    Published,
    SourceOrder,
    SourceState,
    UpdateOrder,
)
from weightsync.errors import Problem
from weightsync.operator.briefing import briefing_for
from weightsync.operator.resource import Status
from weightsync.operator.snapshot import Helper, JobView, Snapshot
from weightsync.publishing import Mark, PartInfo

PEER = replace(TRAINER, pod="peer", key="peer")
MARKS = {A: Mark("run/1/step-1", 10, 10), B: Mark("run/1/step-2", 20, 20)}


def part(name, at=30, run="run", alive=True, **place):
    return PartInfo(f"{name}{place}{at}", f"{run}/1/{name}", at, place, alive=alive)


def passed(own=(), peers=(), replicas=(), groups=(), held=(A,), status=None, **spec):
    of = resource(source={}, status=status, **spec)
    published = [Published(MARKS[each], each) for each in held]
    chosen = [each for each in held if of.spec.pinned in (None, each.name)][-1]
    source = SourceState(
        SourceOrder(None, of.spec.pinned, {}), chosen, [*held], None, published=published
    )
    job = JobView(TRAINER, JobState(1, 1, source, [*groups], parts=[*own]), peers=(PEER,))
    helper = Helper(JobAddress("url", "", ""), 1, JobState(1, 1, None, [], parts=[*peers]))
    result = Pass(Snapshot(of, NOW, [*replicas], job, helpers={"peer": helper}))
    result.assembly = result.snapshot.gathering.assemble
    result.briefing = briefing_for(result.snapshot, result.plan, result.status)
    return result


def grid(name, **options):
    return [part(name, tensor=[t, 2], pipeline=[p, 2], **options) for p in (0, 1) for t in (0, 1)]


def test_the_newest_whole_grid_is_assembled_and_a_missing_rank_is_named():
    whole, newer = grid("step-3"), grid("step-4", at=40)
    result = passed(whole[:2] + newer[:2], whole[2:] + newer[3:], [replica("a", A)])
    assert [each.pod for each in result.assembly.sources] == ["trainer"] * 2 + ["peer"] * 2
    assert result.briefing.keep == ["run/1/step-1", "run/1/step-3"]
    source = result.status.condition("SourceReady")
    lacking = "step-4 has no part from tensor rank 0 of 2 with pipeline rank 1 of 2"
    assert (source.reason, source.message, result.verdict[0]) == (
        "PublishIncomplete",
        lacking,
        "Ready",
    )


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"tensor": [1, 2], "run": "restarted"}, "has no part from"),
        ({"tensor": [1, 2], "alive": False}, "has no part from tensor rank 1"),
        ({"tensor": [1, 4]}, "has the sizes {'tensor': 2}, but one in peer has {'tensor': 4}"),
    ],
)
def test_parts_that_do_not_belong_together_make_no_version(other, message):
    result = passed([part("v", tensor=[0, 2])], [part("v", **other)])
    assert result.assembly is None
    assert message in result.snapshot.gathering.problem.message


def test_every_expert_rank_is_needed():
    parts = [part("v", data=[n, 2], expert=[0, 2]) for n in range(2)]
    assert "expert rank 1 of 2" in passed(parts).snapshot.gathering.problem.message


def test_an_older_part_never_takes_the_fleet_back():
    assert passed([part("step-0", at=5), part("step-1", at=10)]).assembly is None


def test_the_trainer_hears_of_the_oldest_version_on_a_ready_replica():
    fleet = passed(
        replicas=[replica("a", A), replica("b", B), replica("new")], held=(A, B)
    ).briefing.fleet
    assert (fleet.served, fleet.settled, fleet.target) == (MARKS[A], None, MARKS[B])
    assert [(each.pod, each.version) for each in fleet.ready] == [("a", "step-1"), ("b", "step-2")]
    fleet = passed(replicas=[replica("b", B), replica("new")], held=(A, B)).briefing.fleet
    assert (fleet.served, fleet.settled) == (MARKS[B], None)
    assert passed().briefing.fleet.served is None


def test_a_replica_that_is_loading_an_older_version_does_not_count_as_served():
    member = replica("a", B)
    loading = group([member], "Updating", running=UpdateOrder(5, 1, A, "Keep", 600))
    fleet = passed(replicas=[member], groups=[loading], held=(A, B)).briefing.fleet
    assert (fleet.served, fleet.busy, fleet.ready[0].updating) == (None, True, True)


def test_a_refusal_reaches_the_trainer():
    refusing = replica("a", A, refusals={B.stamp: Problem("VersionRefused", "it lacks k_proj")})
    (rejection,) = passed(replicas=[refusing], held=(A, B)).briefing.fleet.rejected
    assert (rejection.mark, rejection.message) == (MARKS[B], "step-2: it lacks k_proj")


@pytest.mark.parametrize("spec", [{"version": "step-1"}, {"suspend": True}])
def test_a_pin_or_suspend_keeps_the_target_and_new_pods_still_get_it(spec):
    status = Status(target=ref(A))
    result = passed(
        [part("step-3")], [], [replica("a", A), replica("new")], [], (A, B), status, **spec
    )
    assert (result.status.target, result.assembly) == (ref(A), None)
    assert result.plan.wants["new"].version == A
    assert result.briefing.fleet.held.endswith(("pinned to step-1", "suspended"))
