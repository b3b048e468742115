"""Reading checkpoints as trainers and the Hub cache leave them, whole or not."""

import contextlib
import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from tests.models import K_PROJ, altered, copied, raw, tensors_in, version_of
from weightsync.cli.checkpoints import newest_checkpoint, newest_version
from weightsync.errors import SyncError
from weightsync.torchjobs.layouts.detect import open_checkpoint
from weightsync.torchjobs.layouts.hf import INDEX
from weightsync.torchjobs.layouts.safetensors_file import read_tensors


def bytes_of(stored):
    return b"".join(bytes(block) for block in stored.blocks(0, stored.spec.nbytes, 1000))


def last_shard(folder):
    return max(folder.glob("model-*.safetensors"))


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    change(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


def test_tensors_are_read_exactly(models):
    stored = open_checkpoint(models / "a").tensors
    assert len(list((models / "a").glob("*.safetensors"))) > 2
    assert {k: bytes_of(v) for k, v in stored.items()} == {
        k: raw(v) for k, v in tensors_in(models / "a").items()
    }


def test_scalars_empty_tensors_and_every_dtype_are_read(tmp_path):
    dtypes = ["bool", "uint8", "uint32", "int64", "float16", "float64", "float8_e4m3fn"]
    tensors = {name: torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in dtypes}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 4)}
    save_file(tensors, tmp_path / "model.safetensors")
    for name, stored in open_checkpoint(tmp_path).tensors.items():
        assert (f"torch.{stored.spec.dtype}", stored.spec.shape) == (
            str(tensors[name].dtype),
            tensors[name].shape,
        )
        assert bytes_of(stored) == raw(tensors.pop(name))
    assert not tensors


def test_the_digest_ignores_sharding_and_wrapper_prefixes(models, tmp_path):
    def wrap(tensors):
        for name in list(tensors):
            tensors[f"_orig_mod.{name}"] = tensors.pop(name)

    assert (
        version_of(altered(models / "a", tmp_path / "x", wrap)).digest
        == version_of(models / "a").digest
    )


def test_the_digest_covers_names_dtypes_shapes_and_bytes(tmp_path):
    zeros = torch.zeros(2, 2, dtype=torch.int16)
    variants = [
        {"w": zeros},
        {"v": zeros},
        {"w": zeros.view(4)},
        {"w": zeros.half()},
        {"w": zeros + 1},
    ]
    digests = []
    for index, tensors in enumerate(variants):
        save_file(tensors, tmp_path / f"{index}.safetensors")
        digests.append(newest_version(tmp_path / f"{index}.safetensors").digest)
    assert len(set(digests)) == len(variants)
    # Digests are stored in status and on pods, so the algorithm must not drift.
    assert digests[0] == "sha256:c159fce7eef1202752892f643c1fbbe82825bd19a2c4d40540d469358278a08d"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.truncate(last_shard(f), last_shard(f).stat().st_size - 1), "is truncated"),
        (lambda f: os.truncate(last_shard(f), 20), "is truncated"),
        (lambda f: os.truncate(last_shard(f), 0), "is truncated"),
        (lambda f: last_shard(f).unlink(), r"is missing model-0000\d"),
        (lambda f: (f / INDEX).unlink(), f"but no {INDEX}"),
        (lambda f: os.truncate(f / INDEX, 50), "cut short or not JSON"),
        (lambda f: os.truncate(f / "config.json", 0), "config.json is cut short"),
        (
            lambda f: last_shard(f).write_text("version https://git-lfs.github.com/spec/v1"),
            "git lfs pull",
        ),
        (lambda f: last_shard(f).write_bytes(bytes(4096)), "not a valid safetensors"),
        (lambda f: edit_index(f, lambda m: m.update(ghost=last_shard(f).name)), "lacks ghost"),
        (
            lambda f: edit_index(f, lambda m: m.update(x="../b/model.safetensors")),
            "not in its folder",
        ),
    ],
)
def test_damage_is_named(models, tmp_path, damage, message):
    folder = copied(models / "a", tmp_path / "step-1")
    damage(folder)
    with pytest.raises(SyncError, match=message):
        newest_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("config.json", "has no model.safetensors"),
        ("model.gguf", "a GGUF file, which is not read"),
        ("mp_rank_00_model_states.pt", "DeepSpeed's own checkpoint, which is not read"),
    ],
)
def test_a_folder_with_no_weights_that_we_read_says_what_it_has(tmp_path, name, message):
    (tmp_path / name).write_text("{}")
    with pytest.raises(SyncError, match=message):
        newest_checkpoint(tmp_path)


def test_colliding_wrapper_names_are_refused(models, tmp_path):
    folder = altered(
        models / "a", tmp_path / "x", lambda t: t.update({f"module.{K_PROJ}": t[K_PROJ]})
    )
    with pytest.raises(SyncError, match=f"{K_PROJ} twice"):
        open_checkpoint(folder)


@given(st.integers(0, 150), st.binary(min_size=1, max_size=4))
def test_a_mangled_header_is_an_error_or_a_consistent_file(tmp_path_factory, position, noise):
    data = bytearray(save({"a": torch.ones(2, 3), "b": torch.ones(5, dtype=torch.int8)}))
    data[position : position + len(noise)] = noise
    path = tmp_path_factory.getbasetemp() / "mangled.safetensors"
    path.write_bytes(data)
    with contextlib.suppress(SyncError):
        assert sum(len(bytes_of(tensor)) for tensor in read_tensors(path).values()) == 29


def test_a_file_of_full_size_that_is_still_open_for_writing_is_unfinished(models, tmp_path):
    folder = copied(models / "a", tmp_path / "x")
    with last_shard(folder).open("r+b"), pytest.raises(SyncError, match="still being written"):
        newest_checkpoint(folder)
    assert newest_checkpoint(folder)[0] == "x"


def test_leftovers_of_an_earlier_save_are_ignored(models, tmp_path):
    sharded = copied(models / "a", tmp_path / "sharded")
    (sharded / "model.safetensors").write_bytes((models / "b/model.safetensors").read_bytes())
    os.utime(sharded / INDEX, (1, 1))
    with pytest.raises(SyncError, match="shards and also a newer model.safetensors"):
        version_of(sharded)
    os.utime(sharded / "model.safetensors", (0, 0))
    (sharded / "model-00001-of-00099.safetensors").write_bytes(b"stale")
    single = copied(models / "b", tmp_path / "single")
    (single / INDEX).write_bytes((models / "a" / INDEX).read_bytes())
    assert version_of(sharded).digest == version_of(models / "a").digest
    assert version_of(single).digest == version_of(models / "b").digest


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_is_read(models, tmp_path, encoding):
    folder = copied(models / "a", tmp_path / "x")
    for name in (INDEX, "config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding=encoding, newline="\r\n")
    assert version_of(folder).manifest == version_of(models / "a").manifest


def test_a_trainers_folder_gives_its_highest_finished_step(models, tmp_path, capsys):
    copied(models / "a", tmp_path / "checkpoint-9")
    copied(models / "b", tmp_path / "checkpoint-10")
    copied(models / "a", tmp_path / "tmp-checkpoint-12")
    last_shard(copied(models / "a", tmp_path / "checkpoint-11")).unlink()
    (tmp_path / "runs").mkdir()
    for name in ("optimizer.pt", "training_args.bin", "trainer_state.json"):
        (tmp_path / "checkpoint-10" / name).write_text("not for us")
    version = newest_version(tmp_path)
    assert (version.name, version.digest) == ("checkpoint-10", version_of(models / "b").digest)
    assert "checkpoint-11 is missing" in capsys.readouterr().err


def test_the_final_model_beside_the_steps_counts_until_a_later_step(models, tmp_path):
    run = copied(models / "b", tmp_path / "run-7")
    step = copied(models / "a", run / "checkpoint-5")
    os.utime(step / INDEX, (1, 1))
    assert newest_checkpoint(run)[0] == "run-7"
    os.utime(run / "model.safetensors", (0, 0))
    assert newest_checkpoint(run)[0] == "checkpoint-5"


def test_verls_marker_holds_back_a_step_whose_weights_look_whole(models, tmp_path):
    copied(models / "a", tmp_path / "global_step_1/actor/huggingface")
    copied(models / "b", tmp_path / "global_step_2/actor/huggingface")
    for step in (1, 2):
        (tmp_path / "latest_checkpointed_iteration.txt").write_text(f"{step}\n")
        assert newest_checkpoint(tmp_path)[0] == f"global_step_{step}"


def test_the_hub_cache_works_by_snapshot_and_by_repository(models, tmp_path):
    repository = tmp_path / "models--org--tiny"
    for commit, model in (("0" * 40, "b"), ("f" * 40, "a")):
        snapshot = repository / "snapshots" / commit
        snapshot.mkdir(parents=True)
        for blob in list(copied(models / model, repository / "blobs" / commit).iterdir()):
            (snapshot / blob.name).symlink_to(f"../../blobs/{commit}/{blob.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("f" * 40)
    for path in (repository, snapshot):
        version = newest_version(path)
        assert (version.name, version.digest) == ("f" * 40, version_of(models / "a").digest)
    last_shard(snapshot).resolve().unlink()
    with pytest.raises(SyncError, match="is missing model-"):
        newest_checkpoint(repository)
