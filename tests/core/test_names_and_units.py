import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from weightsync import contract, units
from weightsync.engines.vllm_releases import release_named
from weightsync.errors import SyncError
from weightsync.manifest import unwrapped, version_name


@given(st.text() | st.sampled_from(["latest", "-latest-", "é" * 70, "x" * 70 + "-1"]))
def test_any_folder_gives_a_label_value_that_is_not_latest(text):
    name = version_name(text)
    assert re.fullmatch(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", name, re.ASCII)
    assert name != "latest"


@pytest.mark.parametrize(
    "name",
    [
        "module._orig_mod.model.layers.0.up.weight",
        "_fsdp_wrapped_module.model.layers.0._fsdp_wrapped_module.up.weight",
        "base_model.model.model.layers.0.up.base_layer.weight",
        "model.layers.0._checkpoint_wrapped_module.up.weight",
    ],
)
def test_wrappers_are_dropped(name):
    assert unwrapped(name) == "model.layers.0.up.weight"


def test_names_that_only_look_wrapped_are_kept():
    assert unwrapped("audio.conv_module.my_base_layer.w") == "audio.conv_module.my_base_layer.w"


def test_sizes_and_durations():
    assert [*map(units.bucket_bytes, ["512Mi", "1G", "4096"])] == [512 << 20, 10**9, 4096]
    assert [*map(units.seconds, ["10m", "1h30m", "45s"])] == [600, 5400, 45]


@pytest.mark.parametrize("text", ["", "0", "512MB", "1.5Gi", "17Gi", "-1", "10", "1s", "25h", "1d"])
@pytest.mark.parametrize("parse", [units.bucket_bytes, units.seconds])
def test_bad_sizes_and_durations_are_named(parse, text):
    with pytest.raises(ValueError, match=f"{re.escape(text)}'? is not"):
        parse(text)


@pytest.mark.parametrize(
    ("release", "packing"),
    [
        ("0.33.0", "unpadded"),
        ("0.34.2.post1", "unpadded"),
        ("0.35.0+cu130", "aligned"),
        ("0.35.0rc1", "per-tensor"),
        ("0.34.1.dev12+gabc", "per-tensor"),
        ("0.99.0", "per-tensor"),
        ("dev", "per-tensor"),
    ],
)
def test_each_release_gets_its_packing(release, packing):
    assert release_named(release).packing == packing


def test_an_old_release_is_refused_by_name():
    with pytest.raises(SyncError, match=r"0\.16\.1 is too old"):
        release_named("0.16.1")


@given(st.builds(contract.UpdateOrder, timeout=st.floats(0, 1e6)))
def test_messages_survive_the_wire(order):
    assert contract.decode(contract.UpdateOrder, contract.encode(order)) == order


@pytest.mark.parametrize("data", [b"", b"[]", b"null", b"7", b"{}", b'{"path": 1}', b"\xff"])
def test_what_is_not_a_message_is_refused(data):
    with pytest.raises(ValueError):  # noqa: PT011
        contract.decode(contract.SourceOrder, data)
