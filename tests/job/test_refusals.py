"""What is refused before any pause, judged against real vLLM's descriptions of its models."""

import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path

import pytest
import torch

from tests.models import K_PROJ, altered, raw, save_llama, tensors_in, version_of
from weightsync.engines.blueprint import Blueprint, Layer, Parameter
from weightsync.engines.vllm_model import read_blueprint
from weightsync.errors import SyncError
from weightsync.manifest import TensorSpec
from weightsync.torchjobs.experts import expert_faults
from weightsync.torchjobs.headroom import headroom
from weightsync.torchjobs.placement import place
from weightsync.torchjobs.readback import Predictor, Verifier

# tests/engines checks that this is still what real vLLM says of the tiny Llama at TP 2.
RECORDED = json.loads((Path(__file__).parent / "vllm_llama_tp2.json").read_text())
LLAMA = read_blueprint(RECORDED["checksums"], RECORDED["trees"], "float32")
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
TIED = Blueprint(tuple(each for each in LLAMA.parameters if each.name != HEAD), "float32")


def prefix_all(tensors):
    for name in list(tensors):
        tensors[f"policy.{name}"] = tensors.pop(name)


def change(name, function):
    return lambda tensors: tensors.update({name: function(tensors[name])})


WRONG_TENSORS = [
    (lambda t: t.pop(K_PROJ), f"lacks {K_PROJ}"),
    (
        lambda t: t.pop("model.layers.0.self_attn.o_proj.weight"),
        "lacks model.layers.0.self_attn.o_proj",
    ),
    (lambda t: t.pop(HEAD), "lacks lm_head.weight"),
    (lambda t: t.update({"v_head.weight": torch.zeros(1, 128)}), "no place for v_head.weight"),
    (prefix_all, "no name matches"),
    (
        change(K_PROJ, lambda w: w[:-1]),
        r"k_proj.weight has shape \[31, 128\], but the engine needs",
    ),
    (change(K_PROJ, lambda w: w.T), r"k_proj.weight has shape \[128, 32\]"),
    (change("model.layers.0.mlp.down_proj.weight", lambda w: w.T), r"needs \[128, 160\]"),
    (change(EMBEDDING, lambda w: torch.cat([w, w[:2]])), r"needs \[300, 128\]"),
    (change("model.norm.weight", lambda w: w[0]), r"has shape \[\], but the engine needs \[128\]"),
    (
        change(K_PROJ, lambda w: w.to(torch.float8_e4m3fn)),
        "float8_e4m3fn, but the engine's layer is not",
    ),
]


@pytest.mark.parametrize(("edit", "message"), WRONG_TENSORS)
def test_wrong_tensors_are_named(models, tmp_path, edit, message):
    with pytest.raises(SyncError, match=message) as caught:
        place(LLAMA, version_of(altered(models / "a", tmp_path / "x", edit)).manifest, None)
    assert caught.value.problem.reason == "VersionRefused"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rms_norm_eps": 0.1}, "rms_norm_eps 0.1"),
        ({"num_attention_heads": 8}, "num_attention_heads 8, but the engine runs with 4"),
        ({"rope_parameters": {"rope_theta": 5}}, "rope_theta 5"),
        ({"rope_parameters": {"rope_theta": 10000, "factor": 4}}, "scaling factor of 4"),
    ],
)
def test_a_config_that_weights_cannot_bring_is_named(models, tmp_path, config, message):
    manifest = version_of(altered(models / "a", tmp_path / "x", **config)).manifest
    with pytest.raises(SyncError, match=message):
        place(LLAMA, manifest, version_of(models / "b").manifest)


def test_the_same_config_as_transformers_4_wrote_it_is_accepted(models, tmp_path):
    older = altered(
        models / "a", tmp_path / "x", rope_parameters=None, rope_scaling=None, rope_theta=10000
    )
    assert (
        len(place(LLAMA, version_of(older).manifest, version_of(models / "b").manifest).tensors)
        == 21
    )


@pytest.mark.parametrize("edit", [lambda t: t.pop(HEAD), lambda t: t.update({HEAD: t[EMBEDDING]})])
def test_tied_embeddings_work_with_and_without_the_head(models, tmp_path, edit):
    placement = place(TIED, version_of(altered(models / "a", tmp_path / "x", edit)).manifest, None)
    assert {tensor.name for tensor in placement.tensors} == tensors_in(models / "a").keys() - {HEAD}


def test_an_untied_head_is_refused_by_a_tied_engine(models):
    with pytest.raises(SyncError, match="the engine ties lm_head.weight"):
        place(TIED, version_of(models / "a").manifest, None)


def test_plain_weights_are_refused_by_a_quantised_engine(models):
    quantised = [
        dataclasses.replace(p, layer=dataclasses.replace(p.layer, quantised="_proj" in p.name))
        for p in LLAMA.parameters
    ]
    with pytest.raises(SyncError, match="bfloat16, but the engine's layer is quantised"):
        place(Blueprint(tuple(quantised), None), version_of(models / "a").manifest, None)


def test_a_layer_for_drafting_is_not_sent_but_any_other_extra_layer_is_refused(models, tmp_path):
    def extend(tensors):
        tensors[K_PROJ.replace(".1.", ".2.")] = tensors[K_PROJ]

    drafting = altered(models / "a", tmp_path / "x", extend, num_nextn_predict_layers=1)
    sent = place(LLAMA, version_of(drafting).manifest, None).tensors
    assert {tensor.name for tensor in sent} == tensors_in(models / "a").keys()
    with pytest.raises(SyncError, match="no place for model.layers.2."):
        place(LLAMA, version_of(altered(models / "a", tmp_path / "y", extend)).manifest, None)


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("nothing", []),
        (
            ".3.",
            [
                f"the version lacks mlp.experts.3.{part}_proj.weight"
                for part in ("down", "gate", "up")
            ],
        ),
        ("down_proj", ["the version lacks mlp.experts.0.down_proj.weight"]),
        ("1.up_proj", ["the version lacks mlp.experts.1.up_proj.weight"]),
    ],
)
def test_every_part_of_every_expert_that_the_router_knows_is_needed(dropped, message):
    names = [
        f"mlp.experts.{n}.{part}_proj.weight" for n in range(4) for part in ("gate", "up", "down")
    ]
    tensors = {
        n: TensorSpec(n, "float32", (4, 8)) for n in [*names, "mlp.gate.weight"] if dropped not in n
    }
    assert expert_faults(tensors, gated=True) == message


def judge(blueprint, folder, checksums, verifier=None):
    version = version_of(folder)
    expectations = place(blueprint, version.manifest, None).expectations
    return (verifier or Verifier(blueprint.dtype)).verify(
        expectations, Predictor(version), checksums
    )


class TestAModelWithUnusualNames:
    @pytest.fixture
    def folder(self, tmp_path):
        return save_llama(tmp_path / "gpt2", seed=1, family="gpt2", tie_word_embeddings=True)

    @pytest.fixture
    def checksums(self, folder):
        return {
            name: hashlib.sha256(raw(each)).hexdigest() for name, each in tensors_in(folder).items()
        }

    @pytest.fixture
    def blueprint(self, checksums):
        return Blueprint(tuple(Parameter(name, name, 0, Layer()) for name in checksums), None)

    def test_is_checksummed_if_all_agree(self, blueprint, folder, checksums):
        assert judge(blueprint, folder, checksums) == "Checksummed"

    def test_is_only_labelled_if_the_engine_rearranges_a_weight_in_every_layer(
        self, blueprint, folder, checksums
    ):
        rearranged = {name: "other" for name in checksums if name.endswith("c_fc.weight")}
        assert judge(blueprint, folder, checksums | rearranged) == "Labelled"

    def test_fails_if_one_layer_differs(self, blueprint, folder, checksums):
        with pytest.raises(SyncError, match=r"other bytes .* transformer.h.1.mlp.c_fc.weight"):
            judge(blueprint, folder, checksums | {"transformer.h.1.mlp.c_fc.weight": "other"})

    def test_fails_if_a_weight_that_once_agreed_no_longer_does(self, blueprint, folder, checksums):
        verifier = Verifier(None)
        judge(blueprint, folder, checksums, verifier)
        with pytest.raises(SyncError, match="transformer.wte.weight"):
            judge(blueprint, folder, checksums | {"transformer.wte.weight": "other"}, verifier)

    def test_fails_if_nothing_agrees(self, blueprint, folder, checksums):
        with pytest.raises(SyncError, match="other bytes"):
            judge(blueprint, folder, dict.fromkeys(checksums, "other"))

    @pytest.mark.parametrize("name", ["transformer.h.1.ln_1.bias", "transformer.wpe.weight"])
    def test_is_refused_if_it_lacks_a_tensor(self, blueprint, folder, tmp_path, name):
        cut = altered(folder, tmp_path / "cut", lambda tensors: tensors.pop(name))
        with pytest.raises(SyncError, match=f"lacks .*{name.removeprefix('transformer.')}"):
            place(blueprint, version_of(cut).manifest, None)


@pytest.mark.parametrize(
    ("second", "changes", "right"),
    [("b", True, True), ("b", False, False), ("a", True, False), ("a", False, True)],
)
def test_an_opaque_checksum_must_change_exactly_when_the_bytes_do(models, second, changes, right):
    verifier, keys = Verifier(None, "opaque"), [parameter.key for parameter in LLAMA.parameters]
    assert judge(LLAMA, models / "a", dict.fromkeys(keys, "1"), verifier) == "Labelled"
    with contextlib.nullcontext() if right else pytest.raises(SyncError, match="other bytes"):
        assert (
            judge(LLAMA, models / second, dict.fromkeys(keys, "2" if changes else "1"), verifier)
            == "Labelled"
        )


def test_an_engine_that_does_not_tell_its_dtypes_is_still_checksummed(models):
    tensors = tensors_in(models / "a")
    held = {name: each.float() if "norm" in name else each.half() for name, each in tensors.items()}
    blueprint = Blueprint(tuple(Parameter(name, name, 0, Layer()) for name in held), None)
    checksums = {name: hashlib.sha256(raw(each)).hexdigest() for name, each in held.items()}
    assert judge(blueprint, models / "a", checksums) == "Checksummed"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": "1000\n", "memory.stat": "anon 300\nfile 600\nshmem 100\n"}, 600),
        ({"memory.max": "max\n", "memory.stat": "anon 300\nshmem 0\n"}, None),
        (
            {
                "memory/memory.limit_in_bytes": "900",
                "memory/memory.stat": "total_rss 5\ntotal_shmem 1",
            },
            894,
        ),
        ({}, None),
    ],
)
def test_headroom_does_not_count_the_page_cache(tmp_path, files, expected):
    (tmp_path / "memory").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert headroom(tmp_path) == expected
