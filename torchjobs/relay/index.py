"""A version cut into chunks, each with a checksum. This is the first thing that a peer is sent."""

import functools
import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from weightsync.contract import VersionInfo
from weightsync.errors import SyncError
from weightsync.manifest import ITEM_SIZES, Manifest, TensorSpec
from weightsync.packing import sending_order
from weightsync.store import WORKERS, Version
from weightsync.torchjobs.layouts.safetensors_file import header_for
from weightsync.torchjobs.relay.delta import CHECKSUM_BYTES, CHUNK_BYTES, checksum
from weightsync.torchjobs.source import stamp_of

MAX_INDEX_BYTES, MAX_CHUNKS = 128 << 20, 4 << 20
_SHA256_BYTES = 32


class Span(NamedTuple):
    tensor: TensorSpec
    start: int  # within the tensor
    size: int
    offset: int  # within the file


class Layout:
    """Where the tensors lie in one safetensors file. A chunk never spans two of them."""

    def __init__(self, tensors: Iterable[TensorSpec]) -> None:
        self.tensors = sending_order(tensors)
        if sum(-(-each.nbytes // CHUNK_BYTES) for each in self.tensors) > MAX_CHUNKS:
            raise SyncError("VersionRefused", "Relay takes versions of up to 4 TiB")
        self.header = header_for(self.tensors)
        self.offsets: dict[str, int] = {}
        self.chunks: list[Span] = []
        self.size = len(self.header)
        for tensor in self.tensors:
            self.offsets[tensor.name], nbytes = self.size, tensor.nbytes
            for start in range(0, nbytes, CHUNK_BYTES):
                size = min(CHUNK_BYTES, nbytes - start)
                self.chunks.append(Span(tensor, start, size, self.size + start))
            self.size += nbytes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.header == other.header

    def __hash__(self) -> int:
        return hash(self.header)


_layout_of = functools.lru_cache(4)(Layout)


@dataclass(frozen=True, eq=False)
class Index:
    manifest: Manifest
    layout: Layout
    sums: Sequence[bytes]
    encoded: bytes

    @functools.cached_property
    def identity(self) -> bytes:
        return hashlib.sha256(self.encoded).digest()


def read_chunk(version: Version, span: Span, buffer: memoryview) -> memoryview:
    version.checkpoint.tensors[span.tensor.name].read_into(buffer[: span.size], span.start)
    return buffer[: span.size]


def index_of(version: Version) -> Index:
    manifest = version.manifest
    layout = _layout_of(frozenset(manifest.tensors.values()))
    sums = [b""] * len(layout.chunks)

    def work(first: int) -> None:
        buffer = memoryview(bytearray(CHUNK_BYTES))
        for number in range(first, len(sums), WORKERS):
            sums[number] = checksum(read_chunk(version, layout.chunks[number], buffer))

    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(work, range(WORKERS)))
    version.checkpoint.require_intact()
    rows = [[each.name, each.dtype, each.shape] for each in layout.tensors]
    hashes = bytes.fromhex("".join(manifest.sha256[each.name] for each in layout.tensors))
    text = json.dumps([manifest.config, rows], sort_keys=True).encode()
    return Index(manifest, layout, sums, zlib.compress(b"".join([text, b"\n", hashes, *sums])))


def parse_index(encoded: bytes, info: VersionInfo) -> Index:
    """Raises ValueError unless it is whole, and describes that version."""
    try:
        inflater = zlib.decompressobj()
        text, _, rest = inflater.decompress(encoded, MAX_INDEX_BYTES).partition(b"\n")
        if not inflater.eof or inflater.unused_data:
            raise ValueError("it is cut, or too large")
        config, rows = json.loads(text)
        tensors = {name: _spec(name, dtype, shape) for name, dtype, shape in rows}
        split = _SHA256_BYTES * len(tensors)
        hashes = map(bytes.hex, _cut(rest[:split], _SHA256_BYTES))
        manifest = Manifest(tensors, dict(zip(tensors, hashes, strict=True)), dict(config))
        if stamp_of(info.name, manifest.digest, config) != info.stamp:
            raise ValueError("it is another version's")
        layout = _layout_of(frozenset(tensors.values()))
        if len(rest) - split != CHECKSUM_BYTES * len(layout.chunks):
            raise ValueError("its checksums do not fit its tensors")
    except (zlib.error, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"the index is not valid: {error}") from error
    return Index(manifest, layout, _cut(rest[split:], CHECKSUM_BYTES), encoded)


def _spec(name: str, dtype: str, shape: list[int]) -> TensorSpec:
    if dtype not in ITEM_SIZES or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("a dtype or a shape makes no sense")
    return TensorSpec(name, dtype, tuple(shape))


def _cut(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]
