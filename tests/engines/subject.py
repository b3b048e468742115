"""One running engine under test, whichever kind it is."""

import contextlib
import hashlib

import pytest
import torch

from hack.lab import ask
from tests.models import greedy_tokens, raw, tensors_in, version_of
from weightsync.engines import DRIVERS
from weightsync.engines.base import HALF_LOADED, Pulse
from weightsync.errors import SyncError
from weightsync.manifest import unwrapped
from weightsync.torchjobs import update
from weightsync.torchjobs.push import Push

KEY = "admin-key-for-tests"
# Several cache blocks long, so that a stale prefix cache would change the answer.
PROMPT = [(index * 37) % 290 + 5 for index in range(300)]


class Subject:
    def __init__(self, kind, url, evidence=None):
        self.kind, self.url = kind, url
        self.engine = next((name for name in DRIVERS if name in kind), "vllm")
        self.driver = DRIVERS[self.engine](url, KEY)
        self.evidence = evidence or ("Acknowledged" if self.engine == "swift" else "Checksummed")

    def pushing(self, *others, bucket_bytes=30_000):
        backend = "gloo" if self.engine == "sglang" else "nccl"
        return contextlib.closing(
            Push([self.url, *others], self.engine, bucket_bytes, 60, None, backend, KEY)
        )

    def generate(self, count=12, adapter=None):
        if self.engine == "sglang":
            sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
            request = {"input_ids": PROMPT, "sampling_params": sampling, "lora_path": adapter}
            return ask(self.url, "/generate", request)["output_ids"]
        settings = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
        if self.engine == "swift":
            message = {"role": "user", "content": " ".join(f"t{token}" for token in PROMPT)}
            request = {
                "infer_requests": [{"messages": [message]}],
                "request_config": {**settings, "return_details": True},
            }
            (reply,) = ask(self.url, "/infer/", request, headers={"Authorization": f"Bearer {KEY}"})
            assert reply["response"]["prompt_token_ids"] == PROMPT
            return reply["response"]["choices"][0]["token_ids"]
        request = {
            "prompt": PROMPT,
            **settings,
            "return_token_ids": True,
            "model": adapter or "model",
        }
        return ask(self.url, "/v1/completions", request)["choices"][0]["token_ids"]

    def assert_serves(self, folder):
        pulse = self.driver.pulse()
        assert pulse == Pulse(
            paused=False, label=None if self.evidence == "Acknowledged" else folder.name
        )
        if self.kind != "double":
            assert self.generate() == greedy_tokens(folder, PROMPT, 12)
        if "tp2" not in self.kind and self.evidence == "Checksummed":
            tensors, attention = tensors_in(folder), "model.layers.1.self_attn"
            fused = torch.cat([tensors[f"{attention}.{part}_proj.weight"] for part in "qkv"])
            expected = hashlib.sha256(raw(fused if self.kind == "double" else fused.float()))
            (held,) = (
                v
                for k, v in self.driver.checksums(30).items()
                if unwrapped(k).endswith(f"{attention}.qkv_proj.weight")
            )
            assert held[:16] == expected.hexdigest()[:16]

    def load(self, folder):
        with self.pushing() as push:
            assert push.update(version_of(folder)).outcomes[self.url].evidence == self.evidence
        self.assert_serves(folder)

    def cut_short(self, folder):
        """An update whose sender dies after three buckets."""
        with pytest.MonkeyPatch.context() as patch, self.pushing() as push:
            load = update.Sender.load

            def load_three(sender, tensors, buckets, deadline, **options):
                load(sender, tensors, buckets[:3], deadline, **options)
                sender.doomed = len(buckets) > 3

            def send_and_die(sender, *arguments):
                send(sender, *arguments)
                if sender.doomed:
                    sender.kill()
                    raise SyncError("SenderFailed", "it was killed")

            send = update.Sender.send
            patch.setattr(update.Sender, "load", load_three)
            patch.setattr(update.Sender, "send", send_and_die)
            report = push.update(version_of(folder))
        assert report.outcomes[self.url].result == "Failed"
        if self.driver.can_pause:
            assert self.driver.pulse() == Pulse(paused=True, label=HALF_LOADED)
