"""Adapters as PEFT saves them: what is read, what fits, and which base each lies on."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.job.test_refusals import LLAMA
from tests.job.test_source import Watcher
from tests.models import copied, save_adapter, save_llama, version_of
from weightsync.engines.base import AdapterSupport
from weightsync.errors import SyncError
from weightsync.torchjobs.adapter_fit import require_fit
from weightsync.torchjobs.layouts.peft import CONFIG, WEIGHTS

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def edited(source, folder, change=None, **settings):
    copied(source, folder)
    (folder / CONFIG).write_text(json.dumps(json.loads((source / CONFIG).read_text()) | settings))
    tensors = load_file(source / WEIGHTS)
    if change:
        change(tensors)
    save_file(tensors, folder / WEIGHTS)
    return folder


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"rank_pattern": {"q_proj": 4}}, "uses rank_pattern"),
        ({"alpha_pattern": {"q_proj": 4}}, "uses alpha_pattern"),
        ({"modules_to_save": ["lm_head"]}, "holds lm_head.weight"),
        ({"target_modules": ["embed_tokens"]}, "only linear layers"),
        ({"init_lora_weights": "pissa"}, "alters the base model"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_an_engine_would_compute_differently_is_refused(models, tmp_path, settings, message):
    with pytest.raises(SyncError, match=message):
        version_of(save_adapter(tmp_path, models / "a", 1, **settings))


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda t: t.pop(f"{Q_PROJ}.lora_B.weight"), {}, r"lacks .*q_proj.lora_B"),
        (lambda t: t.update({f"{Q_PROJ}.lora_A.weight": torch.ones(8)}), {}, r"shape \[8\]"),
        (None, {"r": 4}, "does not fit r 4"),
        (None, {"r": "8"}, "has r '8'"),
        (None, {"lora_alpha": None}, "has lora_alpha None"),
        (None, {"peft_type": "IA3"}, "only LORA"),
    ],
)
def test_a_damaged_adapter_is_named(adapters, tmp_path, change, settings, message):
    with pytest.raises(SyncError, match=message):
        version_of(edited(adapters / "x", tmp_path / "x", change, **settings))


def test_the_adapters_name_in_its_tensors_names_changes_nothing(adapters, tmp_path):
    def as_in_a_state_dict(tensors):
        for name in list(tensors):
            tensors[name.replace(".weight", ".default.weight")] = tensors.pop(name)

    named = edited(adapters / "x", tmp_path / "x", as_in_a_state_dict)
    assert version_of(named).digest == version_of(adapters / "x").digest


@pytest.mark.parametrize("knows_base", [True, False])
@pytest.mark.parametrize(
    ("model", "support", "message"),
    [
        ({}, AdapterSupport(max_rank=4), "has rank 8"),
        ({}, AdapterSupport(modules=["qkv_proj", "up_proj"]), "leave out down_proj, o_proj$"),
        ({"num_hidden_layers": 3}, AdapterSupport(), "no model.layers.2."),
        ({"intermediate_size": 192}, AdapterSupport(), r"192.*but the engine's is .*160"),
    ],
)
def test_an_adapter_that_does_not_fit_is_named(
    models, adapters, tmp_path, knows_base, model, support, message
):
    base = version_of(models / "a").manifest if knows_base else None
    require_fit(LLAMA, AdapterSupport(max_rank=8), version_of(adapters / "x").manifest, base)
    other = save_adapter(tmp_path / "lora", save_llama(tmp_path / "model", 0, **model), 1)
    with pytest.raises(SyncError, match=message):
        require_fit(LLAMA, support, version_of(other).manifest, base)


def test_an_adapted_head_is_refused(models, tmp_path):
    def drop_the_head_itself(tensors):
        del tensors["base_model.model.lm_head.base_layer.weight"]

    saved = save_adapter(tmp_path / "saved", models / "a", 1, target_modules=["q_proj", "lm_head"])
    with pytest.raises(SyncError, match="lm_head.lora_A.weight, which some engines ignore"):
        version_of(edited(saved, tmp_path / "lora", drop_the_head_itself))


class TestTheBase:
    @pytest.fixture
    def base_of(self, tmp_path):
        def scan(**order):
            state = Watcher(tmp_path).scan(**order)
            return {state.chosen.name: [base.name for base in state.bases.values()]}

        return scan

    def test_is_the_boot_weights_if_there_are_only_adapters(self, base_of, adapters, tmp_path):
        copied(adapters / "x", tmp_path / "step-1")
        assert base_of() == {"step-1": []}

    def test_is_the_last_whole_step_before_it(self, base_of, models, adapters, tmp_path):
        for step, source in enumerate([models / "a", models / "b", adapters / "x", models / "a"]):
            copied(source, tmp_path / f"step-{step}")
        assert base_of(pinned="step-2") == {"step-2": ["step-1"]}

    def test_is_the_step_that_its_config_names(self, base_of, models, tmp_path):
        copied(models / "b", tmp_path / "step-2")
        save_adapter(tmp_path / "step-3", copied(models / "a", tmp_path / "step-1"), 1)
        assert base_of() == {"step-3": ["step-1"]}

    def test_must_be_whole(self, models, adapters, tmp_path):
        (copied(models / "b", tmp_path / "step-1") / "model.safetensors").write_bytes(b"\0" * 99)
        copied(adapters / "x", tmp_path / "step-2")
        state = Watcher(tmp_path).scan()
        assert state.chosen is None
        assert "the base of step-2 cannot be used" in state.problem.message
