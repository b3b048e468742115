"""The same weights from every trainer and in every layout, made by the real libraries."""

import filecmp
import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import save_torch_state_dict
from peft import PeftModel
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoModelForCausalLM

from tests.engines.subject import Subject
from tests.models import K_PROJ, holds, same_bytes, tensors_in, version_of
from weightsync.cli.checkpoints import newest_version
from weightsync.contract import SourceOrder
from weightsync.errors import SyncError
from weightsync.store import no_progress
from weightsync.torchjobs.export import export
from weightsync.torchjobs.source import FolderSource

pytestmark = pytest.mark.slow
THREE = ("llama", "qwen2", "moe")
GRIDS = [
    *(f"llama.{each}" for each in ("tp2-pp2", "tp4", "vpp2-dp2")),
    *(f"qwen2.{each}" for each in ("tp2-pp2", "uneven-pp")),
    *(f"moe.{each}" for each in ("tp2-ep2", "tp2-ep4-etp1", "pp2-ep2")),
]
AUTOTP = [f"{family}.autotp" for family in ("llama", "qwen2", "uneven")]
LIVE = [
    *(f"{family}.{way}" for family in THREE for way in ("ddp", "fsdp2", "hsdp", "zero3")),
    *(f"llama.{way}" for way in ("dtensor-tp", "fsdp2-tp", "fsdp2-in-two-parts")),
    *(form + way for form in ("adapter", "merged") for way in (".fsdp2", "16.zero3")),
    "qwen2.fsdp2-stream-cast",
    *AUTOTP,
    *(each.replace(".", ".mcore-") for each in GRIDS),
]
SAVED = {
    **{f"{family}.verl-{way}": "fsdp" for family in THREE for way in ("fsdp2", "hsdp")},
    **dict.fromkeys((*(f"{family}.dcp" for family in THREE), "llama.dcp-fsdp2-tp"), "dcp"),
    **dict.fromkeys(AUTOTP, "autotp"),
    **{each.replace(".", ".mcore-ranks-"): "megatron" for each in GRIDS},
    **{f"{family}.mcore-dist": "megatron-dist" for family in THREE},
    **{GRIDS[last].replace(".", ".mcore-dist-"): "megatron-dist" for last in (2, 4, 7)},
}


def assert_is(truth, digest, exported, scratch):
    version = version_of(truth)
    assert same_bytes(tensors_in(exported), tensors_in(truth))
    assert digest == version.digest
    export(version.checkpoint, scratch / "truth", no_progress)
    (file,) = exported.glob("*.safetensors")
    assert filecmp.cmp(file, scratch / "truth" / file.name, shallow=False)


def assert_reads_as(truth, folder, layout, scratch):
    version = newest_version(folder)
    assert version.checkpoint.layout == layout
    export(version.checkpoint, scratch / "out", no_progress)
    assert_is(truth, version.digest, scratch / "out", scratch)


@pytest.mark.parametrize("name", LIVE)
def test_a_live_trainer(trained, families, tmp_path, name):
    truth = families / name.partition(".")[0]
    assert_is(truth, trained.digests[name], trained.exported / name, tmp_path)


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_layout(trained, families, tmp_path, name):
    truth = families / name.partition(".")[0]
    assert_reads_as(truth, trained.saved / name, SAVED[name], tmp_path)
    assert (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize("family", THREE)
@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_pickled_weights(families, tmp_path, family, shard_size):
    model = AutoModelForCausalLM.from_pretrained(families / family)
    model.config.save_pretrained(folder := tmp_path / "in")
    save_torch_state_dict(
        model.state_dict(), folder, max_shard_size=shard_size, safe_serialization=False
    )
    assert_reads_as(families / family, folder, "hf-bin", tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "nest",
    [
        lambda state: state,
        lambda state: {"model": state, "ema": {"lm_head.weight": torch.ones(1)}, "step": 1},
        lambda state: {f"model.{k}": v for k, v in state.items()} | {"rng": torch.ones(1)},
        lambda state: state | {"optimizer": {"state.lm_head.weight": torch.ones(1)}},
    ],
)
def test_the_model_is_found_in_a_distributed_checkpoint(families, tmp_path, nest):
    dcp.save(nest(tensors_in(families / "llama")), checkpoint_id=tmp_path / "in")
    assert_reads_as(families / "llama", tmp_path / "in", "dcp", tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("keys", [("actor", "ref.model"), ("model", "policy")])
def test_a_save_with_two_models_is_refused(families, tmp_path, keys):
    state = {key: tensors_in(families / "llama") for key in keys}
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    torch.save(state, tmp_path / "both.pt")
    for name in ("dcp", "both.pt"):
        with pytest.raises(SyncError, match="several models"):
            newest_version(tmp_path / name)


def test_a_pickle_with_the_model_beside_its_optimizer(families, tmp_path):
    state = {
        "model_state_dict": tensors_in(families / "llama"),
        "optimizer": {"state": {}},
        "step": 3,
    }
    torch.save(state, tmp_path / "last.pt")
    assert_reads_as(families / "llama", tmp_path / "last.pt", "hf-bin", tmp_path)


def test_a_tied_model_that_is_saved_under_its_heads_name(families, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(families / "qwen2")
    model.config.save_pretrained(tmp_path / "in")
    save_model(model, tmp_path / "in/model.safetensors")
    assert_reads_as(families / "qwen2", tmp_path / "in", "hf", tmp_path)


def test_verls_step_and_actor_folders_can_be_named(trained, families):
    actor = next((trained.saved / "llama.verl-fsdp2").rglob("*_rank_0.pt")).parent
    digests = {newest_version(each).digest for each in (actor, actor.parent)}
    assert digests == {version_of(families / "llama").digest}


def test_one_ranks_file_under_two_names_is_refused(copy_of):
    folder = copy_of("llama.autotp")
    for rank in (1, 2, 3):
        shutil.copy(
            folder / "rank_00_model.safetensors", folder / f"rank_0{rank}_model.safetensors"
        )
    with pytest.raises(SyncError, match="the same rank's shard"):
        newest_version(folder)


@pytest.mark.parametrize(
    "name", ["llama.verl-fsdp2", "llama.mcore-ranks-tp4", "llama.autotp", "llama.dcp"]
)
def test_a_job_follows_the_folder_and_an_engine_gets_its_bytes(
    trained, families, start_double, name
):
    source = FolderSource()
    version = source.get(source.scan(SourceOrder(str(trained.saved / name), None, {})).chosen)
    engine = start_double(families / "llama")
    for tensor in engine.model.tensors.values():
        tensor.zero_()
    with Subject("double", engine.url).pushing() as push:
        assert push.update(version).outcomes[engine.url].evidence == "Checksummed"
    assert holds(engine, families / "llama")


def test_a_pickled_adapter(families, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(families / "llama")
    model = PeftModel.from_pretrained(base, families / "adapter")
    model.save_pretrained(tmp_path / "in", safe_serialization=False)
    assert_reads_as(families / "adapter", tmp_path / "in", "peft", tmp_path)


def test_the_autotp_fixture_has_unequal_shards_and_copies(trained):
    files = sorted((trained.saved / "uneven.autotp").glob("rank_*"))
    assert [len(load_file(file)[K_PROJ]) for file in files] == [32, 16, 32, 16]


@pytest.fixture
def copy_of(trained, tmp_path):
    return lambda name: shutil.copytree(trained.saved / name, tmp_path / name)


@pytest.mark.parametrize(
    ("name", "lost", "message"),
    [
        ("llama.autotp", "rank_01_*", "missing rank 1"),
        ("llama.autotp", "rank_03_*", "missing rank 3"),
        ("llama.autotp", "rank_0[123]_*", "missing rank 1"),
        ("llama.verl-fsdp2", "*_rank_3.pt", "missing rank 3"),
        ("llama.dcp", "__1_0.distcp", "missing __1_0.distcp"),
        ("llama.dcp", ".metadata", "has no .metadata"),
        ("llama.mcore-dist", ".metadata", "has no .metadata"),
        ("llama.mcore-ranks-tp2-pp2", "mp_rank_01_001", "tensor rank 1 of 2 with pipeline rank 1"),
        ("llama.mcore-ranks-tp2-pp2", "mp_rank_0?_001", "tensor rank 0 of 2 with pipeline rank 1"),
        (
            "moe.mcore-ranks-pp2-ep2",
            "mp_rank_00_001_001",
            "pipeline rank 1 of 2 with expert rank 1",
        ),
        ("llama.mcore-ranks-tp4", "config.json", "need the model's Hugging Face config.json"),
    ],
)
def test_what_is_missing_is_named(copy_of, name, lost, message):
    for path in [*(folder := copy_of(name)).rglob(lost)]:
        (shutil.rmtree if path.is_dir() else type(path).unlink)(path)
    with pytest.raises(SyncError, match=message):
        newest_version(folder)


@pytest.mark.parametrize("name", ["llama.verl-fsdp2", "llama.dcp", "llama.mcore-ranks-tp4"])
def test_a_file_that_is_still_being_written_is_unfinished(copy_of, name):
    file = max((folder := copy_of(name)).rglob("*.*"), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes()[:20_000])
    with pytest.raises(SyncError, match="truncated") as caught:
        newest_version(folder)
    assert caught.value.problem.reason == "CheckpointUnfinished"


@pytest.mark.parametrize("tensor", [K_PROJ, "model.norm.weight"])
def test_autotp_copies_that_differ_in_one_bit_are_named(copy_of, tensor):
    state = load_file(file := copy_of("llama.autotp") / "rank_03_model.safetensors")
    state = {name: each.clone() for name, each in state.items()}
    state[tensor].view(torch.int16).view(-1)[-1] ^= 1
    save_file(state, file)
    with pytest.raises(SyncError, match=f"rank_01.* and rank_03.* disagree about {tensor}"):
        newest_version(file.parent)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s["model"]["output_layer.weight"][0].add_(1), "first stage and the last stage"),
        (lambda s: s["model"].update({"decoder.layers.0.gate": torch.ones(1)}), "0 of 2|1 of 2"),
        (
            lambda s: setattr(s["args"], "rotary_interleaved", True),
            "rotary_interleaved is not conv",
        ),
    ],
)
def test_megatron_ranks_that_do_not_fit_are_refused(copy_of, edit, message):
    folder = copy_of("qwen2.mcore-ranks-tp2-pp2")
    state = torch.load(file := next(folder.rglob("mp_rank_00_001/*.pt")), weights_only=False)
    edit(state)
    torch.save(state, file)
    with pytest.raises(SyncError, match=message):
        newest_version(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama.mcore-dist", {"model_type": "gemma2"}, "'gemma2'.* publish.. a stream"),
        ("llama.mcore-dist", {"num_hidden_layers": 6}, "4 layers, but config.json has 6"),
        ("llama.mcore-dist", {"num_key_value_heads": 4}, "heads in config.json imply"),
        ("llama.mcore-dist", {"intermediate_size": 320}, "config.json implies .320, 128"),
        (
            "uneven.autotp",
            {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 48},
            "not whole heads of 48",
        ),
    ],
)
def test_a_config_that_does_not_fit_is_refused(trained, tmp_path, name, change, message):
    config = json.loads((trained.saved / name / "config.json").read_text())
    (tmp_path / "other.json").write_text(json.dumps(config | change))
    with pytest.raises(SyncError, match=message):
        newest_version(trained.saved / name, tmp_path / "other.json")


def test_a_given_config_is_used_and_exported(copy_of, families, tmp_path):
    (folder := copy_of("llama.mcore-dist")).joinpath("config.json").unlink()
    export(newest_version(folder, families / "llama").checkpoint, tmp_path / "out", no_progress)
    loaded, truth = map(
        AutoModelForCausalLM.from_pretrained, (tmp_path / "out", families / "llama")
    )
    assert same_bytes(loaded.state_dict(), truth.state_dict())
