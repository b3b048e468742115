"""Pickles are data, however they were made."""

import os
import pickle
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.models import same_bytes
from weightsync.errors import SyncError
from weightsync.torchjobs.layouts.detect import open_checkpoint
from weightsync.torchjobs.tensors import to_torch

BIN = "pytorch_model.bin"


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def read(folder):
    return {name: to_torch(each) for name, each in open_checkpoint(folder).tensors.items()}


def with_pickle(folder, change):
    torch.save({"w": torch.arange(6.0).view(2, 3)}, folder / BIN)
    with zipfile.ZipFile(folder / BIN) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(folder / BIN, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, change(data) if name.endswith("data.pkl") else data)
    return folder


def test_views_and_dtypes_are_read_as_torch_reads_them(tmp_path):
    base = torch.randn(700, 900)
    state = {"t": base.T, "cut": base[3::2, 5:9], "scalar": base[1, 1], "none": base[:0]}
    state |= {"parameter": torch.nn.Parameter(base[0]), "expanded": base[0, :1].expand(4, 2)}
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.bool, torch.uint16):
        state[str(dtype)] = base[:5].abs().to(dtype)
    torch.save(state, tmp_path / BIN)
    assert same_bytes(read(tmp_path), torch.load(tmp_path / BIN))


@pytest.mark.parametrize(
    "file",
    [
        BIN,
        "adapter_model.bin",
        "model_world_size_1_rank_0.pt",
        "mp_rank_00/model_optim_rng.pt",
        "common.pt",
        ".metadata",
    ],
)
@pytest.mark.parametrize("function", [os.mkdir, eval, torch.load])
def test_a_pickle_that_would_run_code_is_refused_by_name(tmp_path, models, file, function):
    proof = str(tmp_path / "it-ran")
    hostile = {"w": Calls(function, (f"open({proof!r}, 'w')" if function is eval else proof,))}
    (path := tmp_path / file).parent.mkdir(exist_ok=True)
    if file == ".metadata":
        path.write_bytes(pickle.dumps(hostile))
    else:
        torch.save(hostile, path)
    if file == "common.pt":
        (tmp_path / ".metadata").touch()
    with pytest.raises(SyncError, match=f"{function.__name__}', which is not on the allow-list"):
        open_checkpoint(tmp_path, [models / "a/config.json"])
    assert not os.path.exists(proof)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.replace(b"K\x02K\x03", b"K\x09K\x03"), "reaches past its storage"),
        (lambda _: b"cdeepspeed.launcher.runner\nmain\n)R.", "does not hold a state dict"),
        (lambda _: b"})" + b"\x85" * 100_000 + b"Ns.", "nested too deeply"),
        (lambda _: b"})" + b"2\x86" * 100 + b"Ns.", "nested too deeply"),
        (lambda _: b"\x96" + (1 << 40).to_bytes(8, "little"), "no checkpoint needs"),
        (lambda _: b"]r\xff\xff\xff\x7f.", "does not hold a state dict"),
        (lambda data: data[:-2] + b"}bs.", "alters a tensor"),
    ],
)
def test_other_tricks_get_an_error_and_cost_nothing(tmp_path, change, message):
    with pytest.raises(SyncError, match=message):
        read(with_pickle(tmp_path, change))


@given(st.integers(0, 200), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_pickle_never_gives_a_traceback(tmp_path_factory, at, insert, drop):
    folder = tmp_path_factory.mktemp("damaged")
    try:
        tensors = read(with_pickle(folder, lambda data: data[:at] + insert + data[at + drop :]))
    except SyncError as error:
        assert str(folder) in str(error)  # noqa: PT017 - some damage is harmless
    else:
        assert len(tensors) == 1


def test_a_pickle_from_before_torch_1_6_is_named(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / BIN, _use_new_zipfile_serialization=False)
    with pytest.raises(SyncError, match="since torch 1.6"):
        read(tmp_path)
