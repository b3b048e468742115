"""What only real SGLang can show."""

import os
import subprocess

import pytest

from hack import lab
from tests.engines.subject import KEY, Subject
from tests.engines.test_relay import assert_takes_relays
from tests.models import save_llama, version_of
from weightsync.engines.sglang import Sglang
from weightsync.errors import SyncError

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("on_cpu")]


@pytest.mark.extended
def test_one_group_spans_servers_of_two_releases(sglang, older_sglang, models):
    with Subject("sglang", sglang).pushing(older_sglang) as push:
        for name in "ab":
            push.update(version_of(models / name))
            for url in (sglang, older_sglang):
                Subject("sglang", url).assert_serves(models / name)


@pytest.mark.parametrize("key", [None, "a-wrong-key"])
def test_a_missing_or_wrong_key_is_named_and_never_shown(sglang, key):
    with pytest.raises(SyncError, match="it needs its admin key") as caught:
        Sglang(sglang, key).facts()
    assert "wrong-key" not in str(caught.value)


def test_push_needs_no_gpu_and_takes_the_key_as_echo_wrote_it(sglang, models):
    command = [lab.RUNTIME / "from-wheel/bin/weightsync", "push", models / "a", sglang]
    environment = {"PATH": os.environ["PATH"], "WEIGHTSYNC_API_KEY": f"{KEY}\n"}
    subprocess.run([*command, "--engine=sglang", "--backend=gloo"], env=environment, check=True)
    Subject("sglang", sglang).assert_serves(models / "a")


@pytest.mark.extended
def test_qwen2_on_two_ranks(start_sglang, hire, tmp_path):
    settings = {
        "family": "qwen2",
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "intermediate_size": 256,
    }
    boot, newer = (save_llama(tmp_path / f"v{seed}", seed, **settings) for seed in range(2))
    two_cpu_ranks = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "SGLANG_NCCL_SO_PATH": "none"}
    with start_sglang("sglang/1.0.1", boot, "--tp-size=2", **two_cpu_ranks) as url:
        Subject("sglang_tp2", url).load(newer)
        assert_takes_relays(Subject("sglang_tp2", url), hire, boot, tmp_path)
