"""Reads stored tensors into torch. Importing this is slow."""

import torch

from weightsync.stored import StoredTensor


def to_torch(stored: StoredTensor) -> torch.Tensor:
    tensor = torch.empty(stored.spec.shape, dtype=getattr(torch, stored.spec.dtype))
    if stored.spec.nbytes:
        stored.read_into(tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor
