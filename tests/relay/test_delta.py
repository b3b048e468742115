"""The codec, against the bytes that it was given."""

import platform

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models import raw
from weightsync import native
from weightsync.manifest import ITEM_SIZES, PLAIN_FLOATS
from weightsync.torchjobs import readback
from weightsync.torchjobs.relay import delta

SEEDS = st.integers(0, 2**32 - 1)
SIZES = st.one_of(st.integers(1, 200), st.integers(1, 20_000), st.just(delta.CHUNK_BYTES))


def stepped(rate, dtype=torch.bfloat16, count=1 << 19, seed=0):
    torch.manual_seed(seed)
    master = torch.randn(count) * 0.05
    return raw(master.to(dtype)), raw((master + torch.randn(count) * rate).to(dtype))


def round_trip(old, new, dtype="bfloat16"):
    patch, data = delta.encode(old, new, dtype), memoryview(bytearray(old))
    before = delta.apply(data, patch, delta.checksum(new))
    assert data == new
    delta.undo(data, before)
    assert data == old
    assert len(patch) <= 1 + len(new)
    return patch


@settings(max_examples=300)
@given(SEEDS, SIZES, st.floats(0, 1), st.sampled_from([*ITEM_SIZES]), st.sampled_from([1, 4, 256]))
def test_any_bytes_come_back_exactly(seed, size, share, dtype, alphabet):
    random = np.random.default_rng(seed)
    old = random.integers(0, alphabet, size, np.uint8)
    start, stop = sorted(random.integers(0, size + 1, 2))
    new, places = old.copy(), start + np.flatnonzero(random.random(stop - start) < share**4)
    new[places] = random.integers(0, 256, len(places), np.uint8)
    round_trip(old.tobytes(), new.tobytes(), dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("flip", [1, 0x80, 0x7FFF, 0x8000, 0xFFFF, None])
def test_every_bit_pattern_survives_as_a_delta(dtype, flip):
    old = np.arange(1 << 16, dtype=np.uint16).repeat(8)
    new = old.copy()
    new[3::8] ^= np.random.default_rng(0).permutation(old[::8]) if flip is None else np.uint16(flip)
    assert round_trip(old.tobytes(), new.tobytes(), dtype)[:1] != delta.WHOLE


@pytest.mark.parametrize("place", [0, 15, 16, (1 << 19) - 1])
def test_one_change_among_zeros_takes_a_few_bytes(place):
    new = np.zeros(1 << 19, np.uint16)
    new[place] = 0x8001
    assert len(round_trip(bytes(1 << 20), new.tobytes())) < 20


@pytest.mark.parametrize(
    ("rate", "dtype"), [(2e-7, "bfloat16"), (2e-6, "bfloat16"), (2e-7, "float16")]
)
def test_a_training_step_is_far_smaller_than_xor_and_zstd(rate, dtype):
    old, new = stepped(rate, getattr(torch, dtype))
    xor = np.frombuffer(old, np.uint8) ^ np.frombuffer(new, np.uint8)
    assert 2.5 * len(round_trip(old, new, dtype)) < len(zstandard.compress(xor.tobytes(), 1))


def test_a_dense_change_goes_whole():
    old, new = stepped(1e-2)
    assert round_trip(old, new) == delta.WHOLE + new


def test_a_delta_applies_only_to_its_base():
    old, new = stepped(2e-6)
    for place in (0, 12345, len(old) - 1):
        other = bytearray(old)
        other[place] ^= 1
        data = memoryview(other[:])
        with pytest.raises(ValueError, match="checksum"):
            delta.apply(data, delta.encode(old, new, "bfloat16"), delta.checksum(new))
        assert data == other


@pytest.mark.parametrize("count", [1, 17, 4096])
def test_a_mangled_patch_changes_nothing_here_or_next_door(count):
    old, new = stepped(3e-5, count=count)
    patch, expected = delta.encode(old, new, "bfloat16"), delta.checksum(new)
    random, refused = np.random.default_rng(count), 0
    for _ in range(3000):
        mangled = bytearray(patch + random.bytes(random.integers(40) * random.integers(2)))
        for place in random.integers(0, len(mangled), random.integers(4)):
            mangled[place] = random.integers(256)
        if random.random() < 0.3:
            mangled[random.integers(len(mangled)) :] = b""
        if random.random() < 0.3:
            mangled = b"D\x07" + random.bytes(3) + b"\0" + random.bytes(random.integers(300))
        memory = memoryview(bytearray(b"\xaa" * 64 + old + b"\xaa" * 64))
        try:
            delta.apply(memory[64:-64], mangled, expected)
            result = new
        except ValueError:
            result, refused = old, refused + 1
        assert memory == b"\xaa" * 64 + result + b"\xaa" * 64
    assert refused > 1000


@given(SEEDS, SIZES)
def test_the_checksum_sees_any_bit_and_any_swap(seed, size):
    random = np.random.default_rng(seed)
    data = random.integers(0, 2, size, np.uint8) * random.integers(2, dtype=np.uint8)
    flipped, (one, other) = data.copy(), random.integers(0, size, 2)
    flipped[one] ^= 1 << random.integers(8, dtype=np.uint8)
    swapped = flipped.copy()
    swapped[[one, other]] = flipped[[other, one]]
    distinct = {each.tobytes() for each in (data, flipped, swapped)}
    assert len({*map(delta.checksum, distinct)}) == len(distinct)


def test_the_build_for_older_cpus_agrees(monkeypatch):
    old, new = stepped(2e-6)
    patch, expected = delta.encode(old, new, "bfloat16"), delta.checksum(new)
    plain = native.load(platform.machine())
    monkeypatch.setattr(native, "library", lambda: plain)
    delta.apply(data := memoryview(bytearray(old)), patch, expected)
    assert data == new
    round_trip(old, new)


@pytest.mark.parametrize("source", PLAIN_FLOATS)
@pytest.mark.parametrize("target", PLAIN_FLOATS)
def test_checksums_are_predicted_with_torchs_rounding(source, target):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    bits = torch.cat([halves << 16 | low for low in (0, 0x1000, 0x7FFF, 0x8000, 0x8001)])
    values = (bits if source == "float32" else halves.short()).view(getattr(torch, source))
    values = values[~values.isnan()]
    cast = readback._cast(memoryview(raw(values)), source, target)
    assert bytes(cast) == raw(values.to(getattr(torch, target)))
