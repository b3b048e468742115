"""What every real engine and the test double must do."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.subject import PROMPT, Subject
from tests.job.test_refusals import WRONG_TENSORS
from tests.models import altered, greedy_tokens, version_of
from weightsync.engines import DRIVERS
from weightsync.engines.base import HALF_LOADED, Pulse
from weightsync.errors import SyncError

pytestmark = pytest.mark.engine
PAUSING = ["double", "vllm", "sglang", "older_sglang"]
ONE_RANK = [*PAUSING, "swift"]
# With several ranks, vLLM does not recover from a worker's error.
one_rank = pytest.mark.parametrize("engine", ONE_RANK, indirect=True)


@pytest.fixture(params=[*ONE_RANK, "vllm_tp2", "vllm_lora"])
def engine(request, start_double):
    kind = request.param
    return Subject(kind, start_double().url if kind == "double" else request.getfixturevalue(kind))


def test_a_then_b_then_a(engine, models):
    with engine.pushing() as push:
        for name in "aba":
            assert (
                push.update(version_of(models / name)).outcomes[engine.url].evidence
                == engine.evidence
            )
            engine.assert_serves(models / name)


@pytest.mark.extended
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("kind", DRIVERS)
def test_an_engine_on_an_ipv6_address(kind, start_any, models):
    with start_any(kind, models / "boot", host="::1") as url:
        Subject(kind, url).load(models / "a")


def test_wrong_checkpoints_are_refused_on_the_first_push_and_nothing_changes(
    engine, models, tmp_path
):
    engine.load(models / "b")
    before = engine.driver.checksums(30)
    for index, (edit, message) in enumerate(WRONG_TENSORS):
        with engine.pushing() as push, pytest.raises(SyncError, match=message):
            push.update(version_of(altered(models / "a", tmp_path / str(index), edit)))
    assert engine.driver.checksums(30) == before
    engine.assert_serves(models / "b")


@pytest.mark.parametrize("engine", PAUSING, indirect=True)
def test_an_update_that_a_dead_sender_left_open_is_cleared(engine, models):
    engine.driver.pause("Keep", 30)
    engine.driver.set_label(HALF_LOADED)
    engine.driver.begin(30)
    assert engine.driver.pulse() == Pulse(paused=True, label=HALF_LOADED)
    engine.load(models / "a")


@one_rank
def test_a_transfer_that_is_cut_short_leaves_it_paused_until_the_next(engine, models):
    engine.cut_short(models / "a")
    engine.load(models / "b")


@pytest.mark.parametrize(
    ("engine", "in_flight"),
    [
        pytest.param(kind, mode, marks=[pytest.mark.extended] if "older" in kind else [])
        for kind in ("vllm", "sglang", "older_sglang", "swift")
        for mode in DRIVERS[kind.removeprefix("older_")].in_flight_modes
    ],
    indirect=["engine"],
)
def test_a_running_request_meets_the_fate_that_was_asked_for(engine, models, in_flight):
    length = 600
    with engine.pushing() as push, ThreadPoolExecutor() as pool:
        push.update(version_of(models / "a"))
        newer, started = version_of(models / "b"), time.monotonic()
        old = engine.generate(length)
        head_start = (time.monotonic() - started) / 8
        request = pool.submit(engine.generate, length)
        time.sleep(head_start)
        assert push.update(newer, in_flight).outcomes[engine.url].result == "Updated"
        tokens = request.result()
    assert tokens[0] == old[0]
    if in_flight == "Keep":
        assert len(tokens) == length
        # Its context was computed anew, so it ends as the new weights alone would have it.
        assert tokens[-5:] == greedy_tokens(models / "b", PROMPT + tokens[:-5], 5)
    else:
        assert tokens == old[: len(tokens)]
        assert (len(tokens) == length) == (in_flight == "Drain")
    engine.assert_serves(models / "b")


@pytest.mark.parametrize("engine", ["vllm", "sglang"], indirect=True)
def test_requests_that_keep_arriving_never_meet_a_mix_of_two_versions(engine, models):
    truths = [greedy_tokens(models / name, PROMPT, 1) for name in "ab"]
    answers, done = [], threading.Event()

    def keep_asking():
        while not done.is_set():
            answers.append(engine.generate(1))

    with engine.pushing() as push, ThreadPoolExecutor() as pool:
        push.update(version_of(models / "a"))
        clients = [pool.submit(keep_asking) for _ in range(3)]
        try:
            for name in "baba":
                assert (
                    push.update(version_of(models / name)).outcomes[engine.url].result == "Updated"
                )
                assert engine.generate() == greedy_tokens(models / name, PROMPT, 12)
        finally:
            done.set()
        for client in clients:
            client.result()
    assert {tuple(answer) for answer in answers} == {tuple(truth) for truth in truths}
