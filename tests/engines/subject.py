"""One running engine under test, whichever kind it is."""

import contextlib
import hashlib

import pytest
import torch

from hack.lab import ask
from tests.models import greedy_tokens, raw, tensors_in, version_of
from weightsync.engines import DRIVERS
from weightsync.engines.base import HALF_LOADED, Pulse
from weightsync.torchjobs import update
from weightsync.torchjobs.push import Push

KEY = "admin-key-for-tests"
# Several cache blocks long, so that a stale prefix cache would change the answer.
PROMPT = [(index * 37) % 290 + 5 for index in range(300)]


class Subject:
    def __init__(self, kind, url):
        self.kind, self.url = kind, url
        self.engine = "sglang" if "sglang" in kind else "vllm"
        self.driver = DRIVERS[self.engine](url, KEY)

    def pushing(self, *others):
        backend = "gloo" if self.engine == "sglang" else "nccl"
        return contextlib.closing(
            Push([self.url, *others], self.engine, 30_000, 60, None, backend, KEY)
        )

    def generate(self, count=12):
        if self.engine == "sglang":
            sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
            return ask(self.url, "/generate", {"input_ids": PROMPT, "sampling_params": sampling})[
                "output_ids"
            ]
        request = {"prompt": PROMPT, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        return ask(self.url, "/v1/completions", {**request, "return_token_ids": True})["choices"][
            0
        ]["token_ids"]

    def assert_serves(self, folder):
        assert self.driver.pulse() == Pulse(paused=False, label=folder.name)
        if self.kind != "double":
            assert self.generate() == greedy_tokens(folder, PROMPT, 12)
        if "tp2" not in self.kind:
            tensors, attention = tensors_in(folder), "model.layers.1.self_attn"
            fused = torch.cat([tensors[f"{attention}.{part}_proj.weight"] for part in "qkv"])
            expected = hashlib.sha256(raw(fused if self.kind == "double" else fused.float()))
            (held,) = (
                v
                for k, v in self.driver.checksums(30).items()
                if k.endswith(f"{attention}.qkv_proj.weight")
            )
            assert held[:16] == expected.hexdigest()[:16]

    def load(self, folder):
        with self.pushing() as push:
            assert push.update(version_of(folder)).outcomes[self.url].evidence == "Checksummed"
        self.assert_serves(folder)

    def cut_short(self, folder):
        """An update whose sender dies after three buckets."""
        with pytest.MonkeyPatch.context() as patch, self.pushing() as push:
            load = update.Sender.load
            patch.setattr(
                update.Sender, "load", lambda self, t, buckets, d: load(self, t, buckets[:3], d)
            )
            sent = []

            def die_at_the_third(done, total):
                sent.append(done)
                if len(sent) == 3:
                    push._sender.kill()

            report = push.update(version_of(folder), progress=die_at_the_third)
        assert report.outcomes[self.url].result == "Failed"
        assert self.driver.pulse() == Pulse(paused=True, label=HALF_LOADED)
