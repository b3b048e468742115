"""Real engines load what a job has staged beside them."""

from pathlib import Path

import pytest

from hack.lab import ask
from tests.engines.subject import KEY, PROMPT, Subject
from tests.models import greedy_tokens
from tests.relay.crew import problem_of, relay
from tests.relay.weights import steps_from
from weightsync.errors import SyncError

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    "kind", ["double", "vllm", "vllm_lora", "vllm_tp2", "sglang", "older_sglang"]
)
def test_a_whole_version_a_delta_and_a_rollback(
    request, hire, start_double, models, tmp_path, kind
):
    subject = Subject(
        kind, start_double().url if kind == "double" else request.getfixturevalue(kind)
    )
    assert_takes_relays(subject, hire, models / "b", tmp_path)


def assert_takes_relays(subject, hire, model, scratch):
    def names():
        return subject.kind == "double" or [
            e["id"] for e in ask(subject.url, "/v1/models")["data"] if not e.get("parent")
        ]

    source, pod, before = hire(), hire(subject.engine, subject.url, KEY), names()
    first, second = steps_from(model, scratch, 2, share=0.2)
    versions = {folder: source.take(folder) for folder in (first, second)}
    for folder, feeders in ((first, [source]), (second, [source]), (first, [])):
        (report,) = relay(versions[folder], [pod], feeders, bucket_bytes=100_000)
        assert (problem_of(report), report.outcomes[pod.name].evidence) == (None, subject.evidence)
        subject.assert_serves(folder)
    relay(versions[second], [pod], [], load=False)  # the engine must not be using the staged bytes
    subject.assert_serves(first)
    assert names() == before
    assert [*Path("/dev/shm").glob("weightsync-*")] == []


@pytest.mark.parametrize("kind", ["vllm_lora", "sglang_lora"])
def test_an_adapter_and_its_base(request, hire, models, adapters, kind):
    subject = Subject(kind, request.getfixturevalue(kind))
    source, pod = hire(), hire(subject.engine, subject.url, KEY)
    base = source.take(models / "a")
    for name, beneath in (("x", base), ("y", None)):
        (report,) = relay(source.take(adapters / name, [base]), [pod], [source], base=beneath)
        assert problem_of(report) is None
        assert subject.generate(adapter="policy") == greedy_tokens(
            models / "a", PROMPT, 12, adapters / name
        )
    (report,) = relay(base, [pod], [])
    assert (problem_of(report), subject.driver.adapter_support().loaded) == (None, [])


@pytest.mark.extended
def test_a_vllm_that_would_make_weights_up_is_refused(start_vllm, models):
    with (
        start_vllm(models / "boot", "--load-format=dummy") as url,
        pytest.raises(SyncError, match="--load-format dummy"),
    ):
        Subject("vllm", url).driver.facts(broadcast=False)
