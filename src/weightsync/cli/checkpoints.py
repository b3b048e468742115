"""The commands that only read checkpoints: `inspect` and `export`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from weightsync.cli import console
from weightsync.errors import SyncError
from weightsync.manifest import natural_order
from weightsync.store import Checkpoint, Version, seal
from weightsync.torchjobs import export as exporter
from weightsync.torchjobs.layouts.run_folder import list_candidates

CheckpointPath = Annotated[
    Path,
    typer.Argument(
        metavar="PATH",
        help="A checkpoint in any layout, or a folder of steps: its highest finished one is taken.",
        show_default=False,
    ),
]
ConfigPath = Annotated[
    Path | None,
    typer.Option(
        "--config",
        help="The model's config.json, or its folder, if the checkpoint has none.",
        show_default=False,
    ),
]


def newest_checkpoint(path: Path, config: Path | None = None) -> tuple[str, Checkpoint]:
    skipped: list[SyncError] = []
    for candidate in list_candidates(path, config):
        try:
            checkpoint = candidate.open()
        except SyncError as error:
            skipped.append(error)
            continue
        if skipped:
            console.warn(f"taking {candidate.name}, since {skipped[0]}")
        return candidate.name, checkpoint
    raise skipped[0]


def newest_version(path: Path, config: Path | None = None) -> Version:
    name, checkpoint = newest_checkpoint(path, config)
    with console.progress_bar(f"Hashing {name}") as progress:
        return seal(name, checkpoint, progress)


def inspect(
    path: CheckpointPath,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    config: ConfigPath = None,
) -> None:
    """Print a checkpoint's digest, layout and tensors."""
    version = newest_version(path, config)
    tensors = sorted(version.manifest.tensors.values(), key=lambda each: natural_order(each.name))
    if as_json:
        listed = {each.name: {"dtype": each.dtype, "shape": each.shape} for each in tensors}
        print(
            json.dumps(
                {"digest": version.digest, "layout": version.checkpoint.layout, "tensors": listed}
            )
        )
        return
    print(f"Version:  {version.name}")
    print(f"Digest:   {version.digest}")
    print(f"Layout:   {version.checkpoint.layout}")
    print(f"Tensors:  {len(tensors)}, {decimal(version.manifest.nbytes)}\n")
    width = max(len(tensor.name) for tensor in tensors)
    for tensor in tensors:
        print(f"{tensor.name:{width}}  {tensor.dtype:9} {list(tensor.shape)}")


def export(
    path: CheckpointPath,
    out: Annotated[Path, typer.Argument(help="A new or empty folder.", show_default=False)],
    config: ConfigPath = None,
) -> None:
    """Write a checkpoint as a Hugging Face safetensors folder, with its config and tokenizer."""
    exporter.require_empty(out)
    version = newest_version(path, config)
    name, checkpoint = version.name, version.checkpoint
    if not checkpoint.config:
        console.warn(f"{checkpoint.folder} has no config.json, so the export has none either")
    with console.progress_bar(f"Writing {name}") as progress:
        exporter.export(checkpoint, out, progress)
    print(f"Wrote {len(checkpoint.tensors)} tensors of {name} to {out}")
