from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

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
from weightsync.errors import Problem
from weightsync.operator.groups import GATHER_SECONDS
from weightsync.operator.resource import Status
from weightsync.operator.snapshot import Invitation, Probe

STARTING = Probe(problem=Problem("EngineStarting", "refused"))


def test_ranks_follow_each_engines_world_size():
    members = [replica(str(size), facts=replace(FACTS, world_size=size)) for size in (2, 1, 4)]
    order = group(members).order
    assert (order.world_size, [*map(order.rank_offset, order.members)]) == (8, [1, 3, 4])


def test_a_joiner_gets_a_new_group_and_the_warm_one_is_left_alone():
    old = [replica("a", A), replica("b", A)]
    result = Pass(snapshot([*old, replica("c")], [group(old)]))
    assert (result.formed, result.closed, result.delivered) == ([["c"]], [], {})


def test_pods_that_start_together_wait_a_little_to_share_a_group():
    assert Pass(snapshot([replica("a"), replica("b", probe=STARTING)])).formed == []
    patient = replica("a", waiting_since=NOW - GATHER_SECONDS)
    assert Pass(snapshot([patient, replica("b", probe=STARTING)])).formed == [["a"]]


def test_a_group_that_lost_a_member_closes_but_not_in_mid_update():
    members = [replica("a", A), replica("gone", A)]
    assert Pass(snapshot(members[:1], [group(members)])).closed == [1]
    assert Pass(snapshot(members[:1], [group(members, "Updating")], latest=B)).closed == []


def test_a_pod_that_is_up_to_date_is_not_paused_for_another():
    members = [replica("a", B), replica("b", A)]
    result = Pass(snapshot(members, [group(members)], latest=B))
    assert (result.closed, result.delivered) == ([1], {})


def test_engines_are_invited_once_and_only_by_the_operator_that_ordered_the_group():
    pods = [replica("a")]

    def with_invitation(invitations):
        return Pass(snapshot(pods, [group(pods, "Listening")], invitations=invitations))

    assert len(with_invitation({1: Invitation()}).plan.invite) == 1
    assert with_invitation({1: Invitation(sent=True)}).plan.invite == []
    assert (with_invitation({}).plan.invite, with_invitation({}).closed) == ([], [1])


def test_after_a_group_fails_to_form_each_member_tries_alone():
    pods = [replica("a"), replica("b")]
    failed = Pass(snapshot(pods, [group(pods, "Broken", problem=Problem("JoinFailed", "late"))]))
    assert (failed.closed, failed.formed) == ([1], [])
    assert Pass(snapshot(failed.snapshot.replicas)).formed == []  # they back off first
    assert Pass(snapshot(failed.snapshot.replicas, now=NOW + 2)).formed == [["a"], ["b"]]


def test_joiners_groups_are_merged_when_they_pile_up():
    pods = [replica(name, A) for name in "abcd"]
    groups = [group(pods[:2]), group(pods[2:3], attempt=2), group(pods[3:], attempt=3)]
    settled = resource(status=Status(target=ref(A)))
    assert Pass(snapshot(pods[:3], groups[:2], of=settled)).closed == []
    assert Pass(snapshot(pods, groups, of=settled)).closed == [2, 3]


states = st.tuples(
    st.sampled_from([None, A, B]), st.sampled_from(["aligned", "unpadded"]), st.booleans()
)


@given(st.lists(states, max_size=30))
def test_new_groups_cover_every_fit_pod_once_and_mix_nothing(rows):
    pods = [
        replica(
            f"p{index}", serving, facts=replace(FACTS, packing=packing), retry_at=NOW + backing_off
        )
        for index, (serving, packing, backing_off) in enumerate(rows)
    ]
    overdue = [replace(pod, notes=replace(pod.notes, waiting_since=1.0)) for pod in pods]
    plan = Pass(snapshot(overdue, latest=B)).plan
    grouped = [each.key for members in plan.form for each in members]
    fit = {pod.key for pod in pods if pod.notes.retry_at <= NOW}
    assert len(grouped) == len(set(grouped))
    assert {key for key in fit if plan.wants[key]} <= set(grouped) <= fit
    for members in plan.form:
        assert len(members) <= 8
        assert len({(each.probe.facts.packing, plan.wants[each.key]) for each in members}) == 1
