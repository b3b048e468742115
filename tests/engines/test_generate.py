"""rollouts().generate on real engines, and what it does when a replica fails or changes."""

import threading

import pytest

import weightsync
from hack.lab import wait_until
from tests.engines.subject import KEY, PROMPT, Subject
from tests.models import free_port, greedy_tokens, version_of
from tests.trainers.conftest import desk  # noqa: F401
from weightsync.engines.vllm import Vllm
from weightsync.publishing import FleetMember

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("on_cpu")]
PROMPTS = [PROMPT[n : 2 * n + 5] for n in range(7)]
GREEDY = {"max_tokens": 4, "temperature": 0}


def member(pod, url, version="a", engine="vllm"):
    return FleetMember(pod, "serve", engine, url, version, "digest", None, 1, False, KEY)


@pytest.fixture
def announce(desk):  # noqa: F811
    def announcing(*members):
        desk.fleet = {"ready": [*members]}
        listed = [(each.pod, each.version) for each in members]
        wait_until(
            lambda: [(e.pod, e.version) for e in weightsync.rollouts()] == listed, "the news"
        )
        return weightsync.rollouts()

    return announcing


def test_answers_come_in_order_from_all_replicas_that_work(announce, vllm, sglang, models):
    Subject("vllm", vllm).load(models / "a")
    Subject("sglang", sglang).load(models / "b")
    dead = member("dead", f"http://127.0.0.1:{free_port()}")
    fleet = announce(member("v", vllm), dead, member("s", sglang, "b", "sglang"))
    answers = fleet.generate(PROMPTS, **GREEDY, ignore_eos=True)
    assert {(each.pod, each.version) for each in answers} == {("v", "a"), ("s", "b")}
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert answer.tokens == greedy_tokens(models / answer.version, prompt, 4)
    with pytest.raises(weightsync.SyncError, match="refuses the request"):
        fleet.generate(PROMPTS, temperature=-1)
    with pytest.raises(weightsync.SyncError, match="give max_tokens"):
        weightsync.rollouts().generate([[1]], max_new_tokens=2)
    with pytest.raises(TimeoutError, match="7 prompts have no answer after 1 s: dead"):
        announce(dead).generate(PROMPTS, timeout=1)


def test_ms_swift_takes_text(announce, swift, models):
    Subject("swift", swift).load(models / "a")
    texts = [" ".join(f"t{token}" for token in prompt) for prompt in PROMPTS]
    answers = announce(member("w", swift, engine="swift")).generate(texts, **GREEDY)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        truth = greedy_tokens(models / "a", prompt, 4)
        assert (answer.tokens, answer.text.split()[0]) == (truth, f"t{truth[0]}")


def test_an_answer_is_never_credited_to_a_version_that_did_not_make_it(announce, vllm, models):
    generate, engine = Vllm.generate, Subject("vllm", vllm)
    news = threading.Timer(0.5, announce, [member("v", vllm, "b")])

    def update_first(*arguments):
        monkeypatch.undo()
        push.update(version_of(models / "b"))
        news.start()
        return generate(*arguments)

    with engine.pushing() as push, pytest.MonkeyPatch.context() as monkeypatch:
        push.update(version_of(models / "a"))
        monkeypatch.setattr(Vllm, "generate", update_first)
        (answer,) = announce(member("v", vllm)).generate([PROMPT], **GREEDY)
    news.join()
    assert (answer.version, answer.tokens) == ("b", greedy_tokens(models / "b", PROMPT, 4))


def test_a_silent_replica_is_given_up_once_it_is_no_longer_ready(
    announce, vllm, start_double, models
):
    Subject("vllm", vllm).load(models / "a")

    def hang(route, body):
        if route == "v1/completions":
            announce(member("v", vllm))
            silent.thaw.wait()
        return handle(route, body)

    silent = start_double()
    handle, silent.handle = silent.handle, hang
    (answer,) = announce(member("silent", silent.url, None)).generate(
        [PROMPT], **GREEDY, timeout=60
    )
    assert (answer.pod, answer.tokens) == ("v", greedy_tokens(models / "a", PROMPT, 4))
