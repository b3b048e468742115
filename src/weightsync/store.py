"""A version: tensors that have been found, checked against their copies, and hashed."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from weightsync.errors import SyncError
from weightsync.files import Readable
from weightsync.manifest import HEAD, Manifest
from weightsync.stored import StoredTensor

Progress = Callable[[int, int], None]  # bytes done, and bytes in all
WORKERS = min(16, os.cpu_count() or 1)


def no_progress(done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Shard:
    owner: str  # a file or a rank, for messages
    tensor: StoredTensor


@dataclass(frozen=True)
class Checkpoint:
    """Tensors that have been found and opened, but not yet hashed."""

    folder: Path
    layout: str
    tensors: Mapping[str, StoredTensor]
    config: Mapping[str, Any]
    trained_on: str | None = None  # for an adapter, the path or name of its base model
    config_file: Path | None = None
    copies: Sequence[Sequence[Shard]] = ()  # each set must agree

    @cached_property
    def files(self) -> set[Readable]:
        return {chunk.file for tensor in self.tensors.values() for chunk in tensor.chunks}

    def require_intact(self) -> None:
        for file in self.files:
            if not file.intact():
                message = f"{file.path} was overwritten or lost while in use"
                raise SyncError("CheckpointChanged", message)


@dataclass(frozen=True, eq=False)
class Version:
    name: str
    manifest: Manifest
    digest: str
    checkpoint: Checkpoint


def seal(name: str, checkpoint: Checkpoint, progress: Progress = no_progress) -> Version:
    """Hashes a checkpoint, which makes it a version."""
    copies = [shard.tensor for shards in checkpoint.copies for shard in shards]
    sha256 = _hash([*checkpoint.tensors.values(), *copies], progress)
    checkpoint.require_intact()
    for first, *others in checkpoint.copies:
        for other in others:
            if sha256(other.tensor) != sha256(first.tensor):
                raise SyncError(
                    "CheckpointInvalid",
                    f"{first.owner} and {other.owner} disagree about {first.tensor.spec.name},"
                    " of which they should hold the same copy",
                )
    tensors, config = dict(checkpoint.tensors), checkpoint.config
    hashes = {key: sha256(tensor) for key, tensor in tensors.items()}
    manifest = Manifest({key: tensor.spec for key, tensor in tensors.items()}, hashes, config)
    if config.get("tie_word_embeddings") and manifest.repeats_embedding:  # as transformers saves it
        del tensors[HEAD], hashes[HEAD]
        manifest = Manifest({key: tensor.spec for key, tensor in tensors.items()}, hashes, config)
    return Version(name, manifest, manifest.digest, replace(checkpoint, tensors=tensors, copies=()))


def _hash(tensors: Sequence[StoredTensor], progress: Progress) -> Callable[[StoredTensor], str]:
    """Bytes that go by several names are read once."""
    distinct = {each.chunks: each for each in reversed(tensors)}
    total, done, hashes = sum(each.spec.nbytes for each in distinct.values()), 0, {}
    with ThreadPoolExecutor(WORKERS) as pool:
        for key, value in zip(
            distinct, pool.map(StoredTensor.sha256, distinct.values()), strict=True
        ):
            hashes[key] = value
            done += distinct[key].spec.nbytes
            progress(done, total)
    return lambda tensor: hashes[tensor.chunks]
