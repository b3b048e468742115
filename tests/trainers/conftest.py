import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hack import lab
from tests.models import save_adapter, save_llama, save_mixture
from tests.trainers.desk import CONTAINER_VARIABLE, Desk
from weightsync.store import no_progress
from weightsync.torchjobs.export import export
from weightsync.trainer import link


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """The truth, saved by transformers and PEFT."""
    root, deep = tmp_path_factory.mktemp("families"), {"num_hidden_layers": 4, "vocab_size": 301}
    save_llama(root / "llama", 1, num_key_value_heads=2, **deep)
    save_llama(
        root / "qwen2", 2, family="qwen2", num_key_value_heads=2, tie_word_embeddings=True, **deep
    )
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    save_llama(root / "uneven", 3, hidden_size=96, intermediate_size=192, **heads)
    save_mixture(root / "moe", 4, num_key_value_heads=2)
    save_adapter(root / "adapter", root / "llama", 5, r=6, use_rslora=True)
    for narrow in ("", "16"):  # DeepSpeed casts the adapter too
        base = AutoModelForCausalLM.from_pretrained(root / "llama", dtype=torch.bfloat16)
        model = PeftModel.from_pretrained(base, root / "adapter")
        if narrow:
            model.bfloat16().save_pretrained(root / "adapter16")
        model.merge_and_unload().save_pretrained(root / f"merged{narrow}")
    return root


@pytest.fixture(scope="session")
def trained(families, tmp_path_factory):
    """Runs four_ranks.py. What it publishes is exported, and its digests are noted."""
    saved, exported = tmp_path_factory.mktemp("saved"), tmp_path_factory.mktemp("exported")
    digests = {}

    def serve(version):
        digests[version.name] = version.digest
        export(version.checkpoint, exported / version.name, no_progress)

    with contextlib.closing(Desk(2, serve)) as desk:
        command = [sys.executable, "-m", "tests.trainers.four_ranks", families, saved]
        command += [pod.container for pod in desk.pods]
        environment = os.environ | lab.cpu_environment() | {"DS_ACCELERATOR": "cpu"}
        subprocess.run(command, env=environment, cwd=lab.REPO, check=True)
    return SimpleNamespace(saved=saved, exported=exported, digests=digests)


@pytest.fixture
def desk(monkeypatch):
    """This process is a trainer in the first of two pods."""
    with contextlib.closing(Desk(2)) as started:
        monkeypatch.setenv(CONTAINER_VARIABLE, started.pods[0].container)
        monkeypatch.setattr(link, "_link", connection := link.Link())
        yield started
        connection.close()
