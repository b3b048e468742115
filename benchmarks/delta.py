"""Runs Relay's codec on two checkpoint folders. It is for measuring, and is not public."""

import argparse
import contextlib
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from weightsync import contract
from weightsync.cli.checkpoints import newest_version
from weightsync.contract import VersionInfo
from weightsync.errors import SyncError
from weightsync.store import Version, no_progress, seal
from weightsync.torchjobs.export import export
from weightsync.torchjobs.relay import stream
from weightsync.torchjobs.relay.depot import Depot
from weightsync.torchjobs.relay.index import index_of, parse_index
from weightsync.torchjobs.relay.origin import Origin
from weightsync.torchjobs.source import describe


def encode(old: Version | None, new: Version) -> bytes:
    """Two lines that name the versions, and then what a pod that holds `old` would be sent."""
    held = {describe(each): each for each in (old, new) if each}
    origin, info, index = Origin(lambda: held), describe(new), index_of(new)
    has = [stream.NOTHING] * len(index.sums)
    if old and (before := index_of(old)).layout == index.layout:
        has = before.sums
    needs = [(number, each) for number, each in enumerate(has) if each != index.sums[number]]
    lines = [old.digest.encode() if old else b"", contract.encode(info), b""]
    answers = (
        stream.answer(origin, info.stamp, 0, each)
        for each in (b"", stream.request_for(index, needs))
    )
    return b"\n".join(lines) + b"".join(frame for answer in answers for frame in answer)


@contextlib.contextmanager
def applied(old: Version, delta: bytes) -> Iterator[Version]:
    if not delta.startswith(b"sha256:"):
        raise ValueError("FILE is not a delta")
    if (base := delta.partition(b"\n")[0]) != old.digest.encode():
        raise ValueError(f"the delta's base is {base[:80].decode()}, but OLD is {old.digest}")
    depot = Depot()
    try:
        for data in map(io.BytesIO, (encode(None, old), delta)):
            data.readline()
            info, frames = (
                contract.decode(VersionInfo, data.readline()),
                stream.Frames(data.readinto),
            )
            for number in depot.begin(info, parse_index(frames.index(), info), None):
                depot.put(number, frames.patch())
            version = depot.finish()
        if data.read(1) or seal(version.name, version.checkpoint).digest != version.digest:
            raise ValueError("the delta is too long, or its result has another digest")
        yield version
    finally:
        depot.keep_only(())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, arguments in (("encode", ("old", "new", "file")), ("apply", ("old", "file", "out"))):
        command = commands.add_parser(name)
        for argument in arguments:
            command.add_argument(argument, type=Path, metavar=argument.upper())
    options = parser.parse_args()
    try:
        old = newest_version(options.old)
        if options.command == "encode":
            size = options.file.write_bytes(encode(old, new := newest_version(options.new)))
            print(f"{size} bytes, which is 1/{new.manifest.nbytes / size:.1f} of the model")
            return
        with applied(old, options.file.read_bytes()) as version:
            export(version.checkpoint, options.out, no_progress)
            if config := version.manifest.config:
                name = "adapter_config.json" if version.manifest.is_adapter else "config.json"
                (options.out / name).write_text(json.dumps(config, indent=2))
            print(f"Wrote {version.digest} to {options.out}")
    except (OSError, SyncError, ValueError, stream.GoneError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
