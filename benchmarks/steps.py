"""Real AdamW steps on SmolLM2, with an fp32 master copy, saved in bfloat16."""

import os
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hack import lab

LEARNING_RATE, WARM_UP, KEPT = 5e-6, 6, 7
_BATCH, _LENGTH = 2, 64


def trained_steps() -> list[Path]:
    """Folders that are one step apart. They are made once, and kept in the lab."""
    root = lab.LAB / "steps" / f"lr-{LEARNING_RATE}-after-{WARM_UP}"
    folders = [root / f"step-{step}" for step in range(KEPT)]
    if not (folders[-1] / "config.json").exists():
        print(f"Training SmolLM2 for {WARM_UP + KEPT} steps", flush=True)
        _train(folders)
    return folders


def _train(folders: list[Path]) -> None:
    torch.manual_seed(0)
    text = (lab.REPO / "LICENSE").read_text()
    tokens = AutoTokenizer.from_pretrained(lab.SMOLLM2)(" ".join(text.split()))["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(lab.SMOLLM2, dtype=torch.float32)
    # Weights that were just widened all lie halfway between two roundings, and would take many
    # steps to change. In a run under way they lie anywhere.
    for parameter in model.parameters():
        spacing = 2.0 ** (parameter.data.frexp().exponent - 8)
        parameter.data += (torch.rand_like(parameter) - 0.5) * spacing
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    batches = torch.tensor(tokens).unfold(0, _LENGTH, _LENGTH).split(_BATCH)
    for folder, batch in zip([None] * WARM_UP + folders, batches, strict=False):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if folder:
            os.makedirs(folder, exist_ok=True)
            tensors = {name: each.data.bfloat16() for name, each in model.named_parameters()}
            save_file(tensors, folder / "model.safetensors")
            shutil.copyfile(lab.SMOLLM2 / "config.json", folder / "config.json")
