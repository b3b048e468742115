"""Versions that are a small step apart."""

import torch
from safetensors.torch import load_file, save_file

from tests.models import altered, same_bytes, tensors_in


def nudge(tensors, seed, share=0.01):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bfloat16:
            chosen = torch.rand(tensor.shape, generator=generator) < share
            tensors[name] = (
                (tensor.view(torch.int16) ^ chosen * (1 + seed % 3)).short().view(tensor.dtype)
            )


def steps_from(model, root, count, share=0.01):
    folders = []
    for step in range(1, count + 1):
        change = lambda tensors, seed=step: nudge(tensors, seed, share)  # noqa: E731
        folders.append(altered(folders[-1] if folders else model, root / f"step-{step}", change))
    return folders


def assorted(folder):
    """A few megabytes, in many chunks and dtypes."""
    torch.manual_seed(0)
    tensors = {f"w{n}": torch.randn(300, 257).bfloat16() for n in range(24)}
    tensors |= {"large": torch.randn(1100, 1000).bfloat16(), "empty": torch.ones(0, 3)}
    tensors |= {"odd": torch.ones(7, dtype=torch.bool), "scalar": torch.tensor(torch.nan)}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder


def has_staged(hand, folder):
    """Reads the staged file as an engine would."""
    copies = hand.job.holder._copies.values()
    staged = (load_file(each.path / "model.safetensors") for each in copies)
    return any(same_bytes(each, tensors_in(folder)) for each in staged)
