"""Ranks that disagree about some NCCL settings cannot connect, so a sender copies its engines'."""

import pytest

from weightsync.engines.sglang import _sender_environment
from weightsync.engines.vllm_releases import release_named, sender_environment


@pytest.mark.parametrize(
    ("flags", "cumem", "nvls"),
    [({}, "0", "0"), ({"enable_nccl_nvls": True}, "0", "1"), ({"enable_symm_mem": True}, "1", "1")],
)
def test_sglangs_flags_decide_its_memory_settings(flags, cumem, nvls):
    settings = _sender_environment(flags)
    assert (settings["NCCL_CUMEM_ENABLE"], settings["NCCL_NVLS_ENABLE"]) == (cumem, nvls)


@pytest.mark.parametrize(
    ("invariant", "release", "nccl", "protocol"),
    [
        (False, "0.26.0", "2.27.5", None),
        (True, "0.26.0", "2.30.1", "Simple"),
        (True, "0.35.0", "2.27.5", "Simple"),
        (True, "0.35.0", "2.29.7", None),
    ],
)
def test_only_batch_invariant_vllm_pins_any(invariant, release, nccl, protocol):
    info = {
        "vllm_env": {"VLLM_BATCH_INVARIANT": invariant},
        "system_env": {"pip_packages": f"numpy==2.3.5\nnvidia-nccl-cu13=={nccl}"},
    }
    assert sender_environment(release_named(release), info).get("NCCL_PROTO") == protocol
