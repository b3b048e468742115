"""Real NCCL, pinned buffers and CUDA streams. The receivers are test doubles on the GPU."""

import contextlib
import hashlib
import sys

import pytest
import torch

from hack import lab
from tests.models import free_port, raw, tensors_in, version_of
from weightsync.engines.vllm import Vllm
from weightsync.torchjobs.push import Push

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.mark.parametrize("bucket_bytes", [4096, 1 << 26])
def test_a_then_b_then_a_over_nccl(models, tmp_path, monkeypatch, bucket_bytes):
    # NCCL refuses two ranks on one GPU of one host, so each process claims a host of its own.
    for name, value in {
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_HOSTID": "sender",
    }.items():
        monkeypatch.setenv(name, value)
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
