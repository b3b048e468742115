import json
import sys

import pytest
from transformers import AutoModelForCausalLM

from tests.models import K_PROJ, copied, free_port, holds, same_bytes, tensors_in, version_of
from weightsync.cli.main import main
from weightsync.store import no_progress
from weightsync.torchjobs.export import export
from weightsync.torchjobs.layouts.detect import open_checkpoint


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["weightsync", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def test_inspect_prints_the_fixed_json(run, models):
    code, out, _ = run("inspect", models / "a", "--json")
    tensors = {
        k: {"dtype": "bfloat16", "shape": [*v.shape]} for k, v in tensors_in(models / "a").items()
    }
    assert code == 0
    assert json.loads(out) == {
        "digest": version_of(models / "a").digest,
        "layout": "hf",
        "tensors": tensors,
    }
    assert f"{K_PROJ}  " in run("inspect", models / "a")[1]


def test_export_keeps_the_bytes_and_companions_and_drops_training_state(run, models, tmp_path):
    source = copied(models / "a", tmp_path / "run [1]" / "step-1")
    for name in ("tokenizer.json", "optimizer.pt", "trainer_state.json"):
        (source / name).write_text("{}")
    assert run("export", source.parent, tmp_path / "out")[0] == 0
    assert same_bytes(tensors_in(tmp_path / "out"), tensors_in(source))
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}


def test_transformers_loads_a_sharded_export(models, tmp_path):
    export(open_checkpoint(models / "b"), tmp_path / "out", no_progress, shard_bytes=100_000)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    assert same_bytes(loaded, tensors_in(models / "b"))


def test_export_overwrites_nothing(run, models, tmp_path):
    (tmp_path / "precious").write_text("mine")
    code, _, err = run("export", models / "a", tmp_path)
    assert (code, err) == (1, f"error: {tmp_path} exists and is not an empty folder\n")
    assert [path.name for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect /no/[red]such", "/no/[red]such does not exist"),
        ("push MODEL ftp://x --engine vllm", "is not like http://HOST:PORT"),
        ("push MODEL http://me:hunter2@x --engine vllm", "must not hold a user name"),
        ("push MODEL CLOSED --engine vllm", "is not serving: Connection refused"),
        ("push MODEL CLOSED --engine vllm --bucket-size 1MB", "not a size such as"),
        ("push MODEL CLOSED --engine vllm --address foo", "--address: 'foo' does not appear"),
        ("push MODEL CLOSED --engine vllm --backend gloo", "vllm cannot use gloo"),
        ("push MODEL CLOSED --engine sglang --in-flight drain", "sglang has no Drain mode"),
        ("operator --kubeconfig /no/such", "cannot use /no/such: Invalid kube-config"),
        ("operator", "not in a cluster, and no --kubeconfig"),
    ],
)
def test_a_failure_is_one_line_that_names_the_cause(run, models, monkeypatch, arguments, message):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    values = {"MODEL": models / "a", "CLOSED": f"127.0.0.1:{free_port()}"}
    code, _, err = run(*(values.get(word, word) for word in arguments.split()))
    assert (code, err.count("\n")) == (1, 1)
    assert message in err
    assert "hunter2" not in err


@pytest.mark.slow
def test_push_exits_non_zero_and_says_which_engine_is_left_paused(run, start_double, models):
    healthy, faulty = start_double(), start_double()
    faulty.faults = {"update_weights": "ignore"}
    code, out, err = run(
        "push", models / "a", f"{healthy.url}/v1/", healthy.url, faulty.url, "--engine", "vllm"
    )
    assert code == 1
    assert out.startswith(f"{healthy.url} serves a: Checksummed")
    assert f"{faulty.url} is left paused until a push of whole weights succeeds" in err
    assert "the engine holds other bytes" in err
    assert holds(healthy, models / "a")
