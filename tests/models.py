"""Checkpoints written by the real libraries, and the truth about them."""

import json
import shutil
import socket

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from weightsync.store import seal
from weightsync.torchjobs.layouts.hf import open_checkpoint

K_PROJ = "model.layers.1.self_attn.k_proj.weight"
# The vocabulary needs padding, and with TP 2 both ranks hold the one key head.
TINY = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}


def save_llama(
    folder, seed, max_shard_size="1GB", family="llama", dtype=torch.bfloat16, **settings
):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**TINY, **settings}))
    with torch.no_grad():  # norms and biases start out constant, which would hide a missed one
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def altered(source, folder, change=None, **config):
    """A copy of a checkpoint, after `change` has edited its dict of tensors."""
    folder.mkdir(parents=True)
    tensors = tensors_in(source)
    if change:
        change(tensors)
    save_file({k: v.clone().contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    settings = json.loads((source / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def copied(source, folder):
    return shutil.copytree(source, folder, copy_function=shutil.copy)


def version_of(folder):
    return seal(folder.name, open_checkpoint(folder))


def raw(tensor):
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def same_bytes(left, right):
    def described(tensors):
        return {name: (each.dtype, each.shape, raw(each)) for name, each in tensors.items()}

    return described(left) == described(right)


def holds(double, folder):
    return same_bytes(double.model.tensors, tensors_in(folder))


def greedy_tokens(folder, prompt, count):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.tensor([prompt])
    with torch.no_grad():
        for _ in range(count):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], dim=1)
    return tokens[0, len(prompt) :].tolist()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
