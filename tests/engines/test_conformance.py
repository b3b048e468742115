"""What real vLLM and the test double must both do."""

import contextlib
import hashlib

import pytest
import torch

from hack.lab import ask
from tests.job.test_refusals import WRONG_TENSORS
from tests.models import altered, greedy_tokens, raw, tensors_in, version_of
from weightsync.engines.base import HALF_LOADED, Pulse
from weightsync.engines.vllm import Vllm
from weightsync.errors import SyncError
from weightsync.torchjobs import update
from weightsync.torchjobs.push import Push

pytestmark = pytest.mark.engine
# With several ranks, vLLM does not recover from a worker's error.
one_rank = pytest.mark.parametrize("engine", ["double", "vllm"], indirect=True)
# Several cache blocks long, so that a stale prefix cache would change the answer.
PROMPT = [(index * 37) % 290 + 5 for index in range(300)]


def generate(url, count=12):
    request = {
        "prompt": PROMPT,
        "max_tokens": count,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    return ask(url, "/v1/completions", request)["choices"][0]["token_ids"]


def pushing(*urls, bucket_bytes=30_000):
    return contextlib.closing(Push(urls, "vllm", bucket_bytes, 60))


class Subject:
    def __init__(self, kind, url):
        self.kind, self.url, self.driver = kind, url, Vllm(url)

    def assert_serves(self, folder):
        assert self.driver.pulse() == Pulse(paused=False, label=folder.name)
        if self.kind != "double":
            assert generate(self.url) == greedy_tokens(folder, PROMPT, 12)
        if self.kind != "vllm_tp2":
            tensors = tensors_in(folder)
            fused = torch.cat(
                [tensors[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkv"]
            )
            expected = hashlib.sha256(raw(fused if self.kind == "double" else fused.float()))
            key = "dp0:pp0:pcp0:tp0:model.layers.1.self_attn.qkv_proj.weight"
            assert self.driver.checksums(30)[key] == expected.hexdigest()

    def load(self, folder):
        with pushing(self.url) as push:
            assert push.update(version_of(folder)).outcomes[self.url].evidence == "Checksummed"


@pytest.fixture(params=["double", "vllm", "vllm_tp2"])
def engine(request, start_double):
    kind = request.param
    return Subject(kind, start_double().url if kind == "double" else request.getfixturevalue(kind))


def test_a_then_b_then_a(engine, models):
    with pushing(engine.url) as push:
        for name in "aba":
            assert (
                push.update(version_of(models / name)).outcomes[engine.url].evidence
                == "Checksummed"
            )
            engine.assert_serves(models / name)


def test_wrong_checkpoints_are_refused_on_the_first_push_and_nothing_changes(
    engine, models, tmp_path
):
    engine.load(models / "b")
    before = engine.driver.checksums(30)
    for index, (edit, message) in enumerate(WRONG_TENSORS):
        with pushing(engine.url) as push, pytest.raises(SyncError, match=message):
            push.update(version_of(altered(models / "a", tmp_path / str(index), edit)))
    assert engine.driver.checksums(30) == before
    engine.assert_serves(models / "b")


@one_rank
def test_an_update_that_a_dead_sender_left_open_is_cleared(engine, models):
    engine.driver.pause("Keep", 30)
    engine.driver.set_label(HALF_LOADED)
    engine.driver.begin(30)
    with pytest.raises(SyncError, match="during a weight update"):
        engine.driver.leave()
    assert engine.driver.pulse() == Pulse(paused=True, label=HALF_LOADED)
    engine.load(models / "a")
    engine.assert_serves(models / "a")


def cut_short(url, folder):
    """An update whose sender dies after eight buckets."""
    whole = update.pack
    with pytest.MonkeyPatch.context() as patch, pushing(url) as push:
        patch.setattr(update, "pack", lambda *arguments: whole(*arguments)[:8])

        def die_at_the_end(done, total):
            if done == total:
                push._sender.kill()

        report = push.update(version_of(folder), progress=die_at_the_end)
    assert report.outcomes[url].result == "Failed"
    assert Vllm(url).pulse() == Pulse(paused=True, label=HALF_LOADED)


@one_rank
def test_a_transfer_that_is_cut_short_leaves_it_paused_until_the_next(engine, models):
    cut_short(engine.url, models / "a")
    engine.load(models / "b")
    engine.assert_serves(models / "b")
