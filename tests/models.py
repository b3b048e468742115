"""Checkpoints written by the real libraries, and the truth about them."""

import contextlib
import json
import random
import shutil
import socket

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from weightsync.store import seal
from weightsync.torchjobs.layouts.detect import open_checkpoint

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


def save_mixture(folder, seed, **settings):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return save_llama(folder, seed, family="qwen3_moe", head_dim=32, **experts, **settings)


def save_adapter(folder, base, seed, **settings):
    """With no seed, it is as PEFT makes it before training, and changes nothing."""
    torch.manual_seed(seed or 0)
    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", **settings}
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name and seed is not None:
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    return folder


def with_tokenizer(folder):
    """The word `t7` is token 7. ms-swift takes only text."""
    vocabulary = {"<unk>": 0, "<bos>": 1, "<eos>": 2}
    vocabulary |= {f"t{n}": n for n in range(3, TINY["vocab_size"])}
    words = Tokenizer(WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "eos_token": "<eos>"}
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **special)
    tokenizer.save_pretrained(folder)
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


def greedy_tokens(folder, prompt, count, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    tokens = torch.tensor([prompt])
    with torch.no_grad():
        for _ in range(count):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], dim=1)
    return tokens[0, len(prompt) :].tolist()


_PORTS = iter(random.SystemRandom().sample(range(15_000, 29_000), 5_000))


def free_port():
    """Not an ephemeral one, which a connection could take while a server starts."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")
