"""`make bench`: Relay's whole copies and deltas on shaped links, against the usual ways."""

import argparse
import contextlib
import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import torch
import zstandard
from safetensors.torch import load_file

import weightsync
from benchmarks import chart, delta, network, results
from benchmarks.jobs import Process, Publications
from benchmarks.rivals import Rivals
from benchmarks.steps import trained_steps
from hack import lab
from tests.models import version_of
from tests.relay.crew import problem_of, relay

COUNTS, SLOW, FAST, REPEATS = (1, 4, 8, 16), 200, 1000, 3
# The links alone decide these, and they take minutes, so each runs once.
RIVALS = ("group_per_server", "save_and_download", "per_tensor_gloo", "bucketed_gloo")
RIVALS_COUNTS = {SLOW: (8,), FAST: (4, 16)}
LARGE_TIMES, LARGE_COUNT = 10, 2


class Bench:
    def __init__(self, steps: list[dict[str, torch.Tensor]]):
        self.hosts, self._steps = network.build(max(COUNTS)), steps
        self._source = Process(network.SENDER)
        self._publications, self._names = Publications(self._source), itertools.count()
        self.nbytes = sum(each.nbytes for each in steps[0].values())

    def relay(self, count: int, repeats: int = REPEATS, times: int = 1) -> dict:
        """Each whole copy goes to new jobs. The last jobs then take the deltas."""
        fulls, egress = [], []
        for repeat in range(repeats):
            with self._pods(count) as pods:
                idle, sent = [each.memory() for each in pods], network.bytes_sent()
                fulls.append(self._update(pods, self._steps[0], times)[0])
                egress.append(network.bytes_sent() - sent)
                if repeat == repeats - 1:
                    deltas = [self._update(pods, step, times) for step in self._steps[1:]][1:]
                    grown = max(each.memory() - size for each, size in zip(pods, idle, strict=True))
        return {
            "full_seconds": median(fulls),
            "source_egress_copies": median(egress) / self.nbytes / times,
            "delta_seconds": median(seconds for seconds, _ in deltas),
            "delta_bytes": median(nbytes for _, nbytes in deltas),
            "staged_copies": grown / self.nbytes / times,
        }

    @contextlib.contextmanager
    def _pods(self, count: int):
        with ThreadPoolExecutor(count) as pool:
            pods = [*pool.map(lambda host: Process(*host), [*self.hosts.items()][:count])]
            yield pods
            list(pool.map(Process.close, pods))

    def _update(self, pods: list[Process], step: dict, times: int) -> tuple[float, int]:
        name = f"version-{next(self._names)}"
        repeated = ((f"copy{n}.{k}", each) for n in range(times) for k, each in step.items())
        started = time.monotonic()
        weightsync.publish(step if times == 1 else repeated, name)
        reports = relay(self._publications.take(name), pods, [self._source], timeout=600)
        seconds = time.monotonic() - started
        assert [each.held[-1:] for each in pods] == [[name]] * len(pods), [
            *map(problem_of, reports)
        ]
        self._publications.brief(self._publications.mark)
        return seconds, max(each.bytes for each in reports)


def delta_sizes(folders: list) -> dict:
    rows = []
    for old, new in itertools.pairwise(folders[1:5]):
        before, after = (
            torch.cat(
                [
                    t.view(-1).view(torch.int16)
                    for _, t in sorted(load_file(e / "model.safetensors").items())
                ]
            )
            for e in (old, new)
        )
        xor = (before ^ after).numpy()
        ours, theirs = (
            len(delta.encode(version_of(old), version_of(new))),
            len(zstandard.compress(xor, 1)),
        )
        rows.append(
            (theirs / ours, ours, theirs, (before != after).count_nonzero().item() / len(xor))
        )
    keys = ("vs_xor_zstd", "bytes", "xor_zstd_bytes", "changed_share")
    return dict(zip(keys, map(median, zip(*rows, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only the figures that have bars")
    quick, folders = parser.parse_args().quick, trained_steps()
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    steps = [{k: v.clone() for k, v in load_file(e / "model.safetensors").items()} for e in folders]
    bench, rates = Bench(steps), (SLOW,) if quick else (SLOW, FAST)
    runs: dict = {rate: {} for rate in rates}

    def note(rate: int, key: object, figures: object) -> None:
        runs[rate][key] = (
            runs[rate].get(key, {}) | figures if isinstance(figures, dict) else figures
        )
        print(f"{rate} Mbit/s, {key}: {json.dumps(results.rounded(figures))}", flush=True)

    with contextlib.closing(
        Rivals([*bench.hosts.values()][: 1 if quick else None], steps[0])
    ) as rivals:
        for rate in rates:
            network.shape(max(COUNTS), rate)
            note(rate, "one_copy_seconds", median(rivals.one_copy() for _ in range(REPEATS)))
            for count in () if quick else RIVALS_COUNTS[rate]:
                note(rate, count, {f"{e}_seconds": getattr(rivals, e)(count) for e in RIVALS})
    for rate in rates:
        network.shape(max(COUNTS), rate)
        for count in (8, 16) if quick else COUNTS:
            note(rate, count, bench.relay(count, REPEATS if count >= 8 or rate == FAST else 1))
    if not quick:
        note(FAST, f"{LARGE_TIMES}x_to_{LARGE_COUNT}", bench.relay(LARGE_COUNT, 1, LARGE_TIMES))
        chart.draw(runs[SLOW][8], runs[SLOW]["one_copy_seconds"], lab.REPO / "docs/speed.svg")
    slow, sizes = runs[SLOW], delta_sizes(folders)
    results.record(
        {
            "full_16_vs_one_copy": slow[16]["full_seconds"] / slow["one_copy_seconds"],
            "source_egress_copies": slow[16]["source_egress_copies"],
            "delta_8_speedup_vs_one_copy": slow["one_copy_seconds"] / slow[8]["delta_seconds"],
            "delta_size_vs_xor_zstd": sizes["vs_xor_zstd"],
            "staged_copies": max(slow[count]["staged_copies"] for count in (8, 16)),
            "relay": {"model_bytes": bench.nbytes, "delta": sizes, "by_megabits": runs},
        }
    )


if __name__ == "__main__":
    main()
