"""Real NCCL, pinned buffers and CUDA streams. The receivers are stand-ins on the GPU."""

import contextlib
import hashlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from hack import lab
from tests.models import free_port, raw, tensors_in, version_of
from weightsync.contract import GroupOrder, Member
from weightsync.engines.vllm import Vllm
from weightsync.packing import pack, sending_order
from weightsync.torchjobs.push import Push
from weightsync.torchjobs.sender import Sender

DEFAULTS = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0", "TORCH_DIST_USE_NCCL2": "0"}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(autouse=True)
def nccl_on_loopback(monkeypatch):
    # NCCL refuses two ranks on one GPU of one host, so each process claims a host of its own.
    for name, value in {
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_HOSTID": "sender",
    }.items():
        monkeypatch.setenv(name, value)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("bucket_bytes", [4096, 1 << 26])
def test_a_then_b_then_a_over_nccl(models, tmp_path, bucket_bytes):
    with contextlib.ExitStack() as stack:
        urls = []
        for index in range(2):
            port, log = free_port(), tmp_path / f"{index}.log"
            command = [
                sys.executable,
                "-m",
                "hack.double",
                models / "boot",
                "--host=127.0.0.1",
                f"--port={port}",
            ]
            process = stack.enter_context(
                lab.running(command, {"NCCL_HOSTID": f"engine-{index}"}, log)
            )
            urls.append(f"http://127.0.0.1:{port}")
            lab.wait_until_serving(urls[-1], process, log)
        push = stack.enter_context(contextlib.closing(Push(urls, "vllm", bucket_bytes, 120)))
        for name in "aba":
            report = push.update(version_of(models / name))
            head = hashlib.sha256(raw(tensors_in(models / name)["lm_head.weight"])).hexdigest()
            for url in urls:
                assert report.outcomes[url].evidence == "Checksummed"
                assert Vllm(url).checksums(30)["dp0:pp0:pcp0:tp0:lm_head.weight"] == head


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "backend", "device"),
    [
        ("sglang", "gloo", "cpu"),
        ("swift", "nccl", "cpu"),
        pytest.param("sglang", "nccl", "cuda:0", marks=[pytest.mark.gpu, needs_gpu]),
        pytest.param("swift", "nccl", "cuda:0", marks=[pytest.mark.gpu, needs_gpu]),
    ],
)
def test_the_other_wires_carry_exact_bytes(request, models, engine, backend, device):
    if device == "cpu":
        request.getfixturevalue("on_cpu")
    version, truth = version_of(models / "a"), tensors_in(models / "a")
    buckets = pack(sending_order(version.manifest.tensors.values()), "flattened", 4096)
    members, deadline = [Member("", "", "", 1)], time.monotonic() + 180
    order = GroupOrder(
        1, engine, "127.0.0.1", free_port(), members, "flattened", 4096, 120, backend, DEFAULTS
    )
    script = {"sglang": ["join_as_sglang.py", backend], "swift": ["host_as_swift.py"]}[engine]
    with contextlib.closing(Sender(order)) as sender:
        arguments = [sender.wait_until_listening(), *script[1:], device]
        arguments += [each[-1].end for each in buckets]
        receiver = subprocess.Popen(
            [sys.executable, Path(__file__).with_name(script[0]), *map(str, arguments)],
            env={**os.environ, **DEFAULTS, "NCCL_HOSTID": "engine", "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            text=True,
        )
        sender.wait_until_formed()
        sender.load(version.checkpoint.tensors, buckets, deadline)
        sender.send(deadline, lambda _: None)
        received = receiver.communicate(timeout=60)[0].split()[-1]
    sent = b"".join(raw(truth[piece.tensor]) for bucket in buckets for piece in bucket)
    assert received == hashlib.sha256(sent).hexdigest()
