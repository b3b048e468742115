"""Which new pods fork from which running ones, and what waits meanwhile."""

import json
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hack.lab import REPO
from tests.operator_logic.fleet import NOW, A, B, Pass, group, ref, replica, resource, snapshot
from weightsync.contract import ForkOrder, ForkState, JobAddress, JobState
from weightsync.engines.base import EngineFacts
from weightsync.errors import Problem, SyncError
from weightsync.operator.groups import member_of
from weightsync.operator.pods import Build
from weightsync.operator.seed import NO_FLAGS, advance_forks, flags_for
from weightsync.operator.snapshot import Errand, Fork, Helper, Probe
from weightsync.operator.workloads import deployment_for

SEEDED = {"engine": "sglang", "bootstrap": "Seed"}
ROLLOUT = resource({**SEEDED, "podSelector": {"matchLabels": {"a": "b"}}}).spec.rollouts[0]
FACTS = EngineFacts("1.0.1", 2, "flattened", can_seed=True)
BUILD, PORTS = Build("recipe", "image"), (29001, 29002)


def running(name, serving=A, build=BUILD, facts=FACTS, ip="10.0.0.2"):
    each = replica(name, serving, facts=facts)
    pod = replace(each.pod, ip=ip, builds={"main": build}, takes_seed=True, seed_flags=NO_FLAGS)
    return replace(each, pod=pod, rollout=ROLLOUT)


def waiting(name, **options):
    each = running(name, None, **options)
    return replace(each, pod=replace(each.pod, seed_flags=None), container=None, probe=Probe())


def booting(name):
    each, starting = running(name, None), Probe(problem=Problem("EngineStarting", ""))
    return replace(each, pod=replace(each.pod, seed_flags="flags"), probe=starting)


def during(phase, jobs_phase, groups=(), latest=A, new=None, **changes):
    seed, new = running("seed"), new or booting("new")
    state = ForkState(ForkOrder("new", member_of(seed), "", [*PORTS], 600), jobs_phase, "print")
    helper = Helper(JobAddress("", "", ""), 29000, JobState(1, 1, None, [], fork=state))
    record = replace(seed.record, container="new") if phase in ("Copying", "Checking") else None
    forks = {"new": Fork(phase, NOW, "seed", PORTS, record)}
    changes = {"helpers": {"seed": helper}, "forks": forks, **changes}
    return snapshot([seed, new], groups, latest=latest, **changes)


def phases(observed):
    return {uid: each.phase for uid, each in advance_forks(observed, ref(A)).forks.items()}


@given(st.integers(0, 5), st.integers(0, 9))
def test_each_seed_takes_one_fork_and_other_pods_wait(seeds, new):
    pods = [running(f"s{n}") for n in range(seeds)] + [waiting(f"n{n}") for n in range(new)]
    forks = advance_forks(snapshot(pods), ref(A)).forks.values()
    chosen = [each.seed for each in forks if each.phase == "Preparing"]
    assert len(chosen) == len(set(chosen)) == min(seeds, new)
    assert len(forks) == (new if seeds else 0)


@pytest.mark.parametrize(
    ("seed", "new"),
    [
        (running("seed", build=Build("another TP size or dtype", "image")), waiting("new")),
        (running("seed", build=Build("recipe", "the tag has moved")), waiting("new")),
        (running("seed", facts=replace(FACTS, can_seed=False)), waiting("new")),
        (running("seed", None), waiting("new")),
        (running("seed"), waiting("new", ip="fd00::2")),
    ],
)
def test_with_no_fit_seed_a_pod_boots_at_once(seed, new):
    assert phases(snapshot([seed, new])) == {}
    assert flags_for(snapshot([seed, new]), new) == NO_FLAGS


def test_a_seed_that_is_behind_is_waited_for_but_not_for_ever():
    pods = [running("seed", B), waiting("new")]
    assert phases(snapshot(pods)) == {"new": "Seeking"}
    assert phases(snapshot(pods, forks={"new": Fork("Seeking", NOW - 301)})) == {}


def test_the_flags_name_the_seeds_job_and_are_withdrawn_after_the_copy():
    offered, checking = during("Offered", "Waiting"), during("Checking", "Copied")
    flags = json.loads(flags_for(offered, offered.replicas[1]))
    assert [*flags.values()] == ["remote_instance", "10.0.0.2", 29000, "[29001, 29002]"]
    assert flags_for(checking, checking.replicas[1]) == NO_FLAGS


def test_a_copy_and_an_update_never_overlap():
    updating, idle = ([group([running("seed")], phase)] for phase in ("Updating", "Ready"))
    assert phases(during("Offered", "Asking", updating)) == {"new": "Offered"}
    assert phases(during("Offered", "Asking", idle)) == {"new": "Copying"}
    assert Pass(during("Copying", "Copying", idle, latest=B)).delivered == {}
    assert Pass(during("Offered", "Waiting", idle, latest=B)).delivered == {1: B}


@pytest.mark.parametrize("problem", [None, Problem("ChecksumMismatch", "they differ")])
def test_a_forked_pod_is_ready_only_if_its_checksums_are_the_seeds(problem):
    observed = during("Checking", "Copied", new=replace(running("new", None), probe=Probe(FACTS)))
    assert Pass(observed).gates["new"] is False
    forking = advance_forks(replace(observed, checks={"new": Errand("new", problem)}), ref(A))
    after = Pass(replace(observed, replicas=forking.replicas, forks=forking.forks))
    assert after.gates["new"] is (problem is None)
    assert [each.reason for each in forking.events] == ["ForkFailed" if problem else "Forked"]


def test_a_seed_that_dies_in_mid_copy_ends_the_fork():
    observed = during("Copying", "Copying")
    assert phases(replace(observed, replicas=observed.replicas[1:])) == {"new": "Abandoned"}


def owned_pod(**container):
    template = {"spec": {"containers": [{"name": "sglang", "image": "image", **container}]}}
    owner = resource({**SEEDED, "deployment": {"template": template}})
    return deployment_for(owner, "name", owner.spec.rollouts[0])["spec"]["template"]["spec"]


def test_the_example_gives_adopted_pods_what_owned_ones_get():
    _, deployment = yaml.safe_load_all((REPO / "examples/seed-adopted.yaml").read_text())

    def essentials(pod):
        (init,), (engine,) = pod["initContainers"], pod["containers"]
        return init["name"], init["command"], engine["args"][-2:], pod["volumes"][0]["downwardAPI"]

    assert essentials(deployment["spec"]["template"]["spec"]) == essentials(owned_pod(args=["-x"]))


@pytest.mark.parametrize("command", [["bash", "-lc", "serve"], ["serve", "--config=mine.yaml"]])
def test_a_command_that_cannot_be_given_the_flags_says_what_to_add(command):
    with pytest.raises(SyncError, match="give SGLang --config"):
        owned_pod(command=command)
