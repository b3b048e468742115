"""Predicts an engine's checksums from a version's own bytes, and judges what the engine reports."""

import hashlib
import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from weightsync.contract import Evidence
from weightsync.engines.blueprint import ChecksumKind
from weightsync.errors import SyncError, some_of
from weightsync.manifest import ITEM_SIZES, PLAIN_FLOATS
from weightsync.store import WORKERS, Version
from weightsync.stored import BLOCK_BYTES, StoredTensor
from weightsync.torchjobs.placement import Expectation, role_of
from weightsync.torchjobs.sharding import Cut, Recipe

_DIGITS = {"sha256": 64, "sha256-prefix": 16}
# By parameter: the hashes of the tensors that were sent for it, and each rank's checksum of it.
_Pairs = dict[str, tuple[list[str], list[str | None]]]


class Predictor:
    """Checksums for one version, each worked out once however many engines need it."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self._known: dict[tuple[Recipe, str], str] = {}
        self._lock = threading.Lock()

    def stored_dtype(self, recipe: Recipe) -> str:
        return self.version.manifest.tensors[recipe.cuts[0].tensor].dtype

    def sources(self, recipe: Recipe) -> list[str]:
        return [self.version.manifest.sha256[cut.tensor] for cut in recipe.cuts]

    def checksums(self, wanted: list[tuple[Recipe, str]]) -> list[str]:
        """The SHA-256 of each recipe's elements, once the engine has cast them to the dtype."""
        with self._lock, ThreadPoolExecutor(WORKERS) as pool:
            new = [*{pair for pair in wanted if pair not in self._known}]
            if hashed := dict(zip(new, pool.map(lambda pair: self._hash(*pair), new), strict=True)):
                self.version.checkpoint.require_intact()
                self._known |= hashed
            return [self._known[pair] for pair in wanted]

    def _hash(self, recipe: Recipe, dtype: str) -> str:
        name = recipe.cuts[0].tensor
        if recipe == Recipe((Cut(name),)) and dtype == self.stored_dtype(recipe):
            return self.version.manifest.sha256[name]
        digest = hashlib.sha256()
        for cut in recipe.cuts:
            tensor = self.version.checkpoint.tensors[cut.tensor]
            for block in _blocks(tensor, cut):
                digest.update(_cast(block, tensor.spec.dtype, dtype))
        digest.update(bytes(recipe.zeros * ITEM_SIZES[dtype]))
        return digest.hexdigest()


def _blocks(tensor: StoredTensor, cut: Cut) -> Iterator[memoryview]:
    spec = tensor.spec
    if cut.axis is None or not spec.nbytes:
        yield from tensor.blocks(0, spec.nbytes)
        return
    row = spec.nbytes // spec.shape[0]
    if cut.axis == 0:
        yield from tensor.blocks(cut.start * row, cut.stop * row)
        return
    column = row // spec.shape[1]
    for block in tensor.blocks(0, spec.nbytes, math.ceil(BLOCK_BYTES / row) * row):
        rows = np.frombuffer(block, np.uint8).reshape(-1, row)
        yield rows[:, cut.start * column : cut.stop * column].flatten().data


def _cast(block: memoryview, source: str, target: str) -> memoryview:
    """Rounds as an engine's loader does. Importing torch for it would cost the engine's memory."""
    if source == target or not block.nbytes:
        return block
    if source == "bfloat16":
        wide = (np.frombuffer(block, np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        wide = np.frombuffer(block, source).astype(np.float32, copy=False)
    if target != "bfloat16":
        with np.errstate(over="ignore"):
            return wide.astype(target, copy=False).data.cast("B")
    bits = wide.view(np.uint32)  # to the nearest, and on a tie to the even one
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).data.cast("B")


def _pairs(
    expectations: list[Expectation], predictor: Predictor, actual: Mapping[str, str]
) -> _Pairs:
    """An opaque checksum must change if, and only if, the bytes that were sent did."""
    pairs: _Pairs = {}
    for each in expectations:
        # Small changes to wider floats can vanish when the engine rounds them.
        if each.certain and each.recipe and ITEM_SIZES[predictor.stored_dtype(each.recipe)] == 2:
            _, held = pairs.setdefault(each.parameter.name, (predictor.sources(each.recipe), []))
            held.append(actual.get(each.parameter.key))
    return pairs


@dataclass
class Verifier:
    """Judges one engine, and remembers what each update reveals about it."""

    engine_dtype: str | None
    kind: ChecksumKind = "sha256"
    # By role. Having an entry also means that the role's checksums can be predicted.
    _dtypes: dict[str, str] = field(default_factory=dict)
    _rearranged: set[str] = field(default_factory=set)  # roles that are not worth hashing again
    _pairs: _Pairs = field(default_factory=dict)  # of the last update

    def _checkable(self, expectations: list[Expectation]) -> list[Expectation]:
        if self.kind not in _DIGITS:
            return []
        return [
            e
            for e in expectations
            if e.recipe and role_of(e.parameter.name) not in self._rearranged
        ]

    def prepare(self, expectations: list[Expectation], predictor: Predictor) -> None:
        """Does the hashing ahead, so that the engine is not kept paused for it."""
        predictor.checksums([self._guess(e, predictor) for e in self._checkable(expectations)])

    def verify(
        self, expectations: list[Expectation], predictor: Predictor, actual: Mapping[str, str]
    ) -> Evidence:
        """Raises SyncError if the engine provably holds other bytes than the version's."""
        checkable = self._checkable(expectations)
        doubtful = self._unmatched(checkable, predictor, actual, None)
        # An engine keeps a few parameters in another dtype than the rest, and does not say which.
        for dtype in PLAIN_FLOATS:
            firsts = {role_of(e.parameter.name): e for e in doubtful if self._is_new(e)}
            if len(self._unmatched(firsts.values(), predictor, actual, dtype)) < len(firsts):
                doubtful = self._unmatched(doubtful, predictor, actual, None)
        # A difference is excused only in a role that has never agreed, while other roles do.
        wrong = {
            e.parameter.name
            for e in doubtful
            if e.certain or not self._dtypes or not self._is_new(e)
        }
        wrong |= {e.parameter.name for e in expectations if e.parameter.key not in actual}
        pairs = _pairs(expectations, predictor, actual) if self.kind == "opaque" else {}
        wrong |= {
            name
            for name, (sent, held) in pairs.items()
            if name in self._pairs
            and (sent == self._pairs[name][0]) != (held == self._pairs[name][1])
        }
        if wrong:
            message = f"the engine holds other bytes than were sent for {some_of(sorted(wrong))}"
            raise SyncError("ChecksumMismatch", message)
        self._pairs = pairs
        self._rearranged |= {role_of(e.parameter.name) for e in doubtful}
        predicted = len(actual) == len(expectations) == len(checkable)
        return "Checksummed" if predicted and not doubtful else "Labelled"

    def _is_new(self, expectation: Expectation) -> bool:
        return role_of(expectation.parameter.name) not in self._dtypes

    def _guess(
        self, expectation: Expectation, predictor: Predictor, dtype: str | None = None
    ) -> tuple[Recipe, str]:
        assert expectation.recipe
        stored = predictor.stored_dtype(expectation.recipe)
        if stored not in PLAIN_FLOATS:
            return expectation.recipe, stored
        learned = self._dtypes.get(role_of(expectation.parameter.name))
        return expectation.recipe, dtype or learned or self.engine_dtype or stored

    def _unmatched(
        self,
        expectations: Iterable[Expectation],
        predictor: Predictor,
        actual: Mapping[str, str],
        dtype: str | None,
    ) -> list[Expectation]:
        guesses = {e: self._guess(e, predictor, dtype) for e in expectations}
        unmatched = []
        for expectation, checksum in zip(
            guesses, predictor.checksums([*guesses.values()]), strict=True
        ):
            if actual.get(expectation.parameter.key) == checksum[: _DIGITS[self.kind]]:
                self._dtypes[role_of(expectation.parameter.name)] = guesses[expectation][1]
            else:
                unmatched.append(expectation)
        return unmatched
