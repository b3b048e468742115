"""publish(): copies this rank's weights, and leaves the rest to the job."""

import itertools
import re
import secrets
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from weightsync import units
from weightsync.errors import SyncError
from weightsync.grid import Place
from weightsync.manifest import version_name
from weightsync.publishing import PartInfo
from weightsync.torchjobs.layouts import megatron
from weightsync.trainer import places, weights
from weightsync.trainer.buffers import Buffer, Pool
from weightsync.trainer.copying import Copier
from weightsync.trainer.link import Call, Link, Offer, link

_MAX_TENSORS = 250_000
_DTYPES = (None, torch.float32, torch.float16, torch.bfloat16)


class Update:
    """A version on its way to the pods."""

    def __init__(self, connection: Link, call: Call) -> None:
        self._link, self._call = connection, call

    @property
    def version(self) -> str:
        return self._call.name

    def wait(self, timeout: float = 600) -> None:
        """Returns once some replicas are ready, and all of those serve this version or a newer one.

        Raises SyncError at once if the version is refused, or the WeightSync is pinned to another
        or suspended. After `timeout` seconds it raises one that is also a TimeoutError.
        """
        if not (isinstance(timeout, int | float) and 0 <= timeout < threading.TIMEOUT_MAX):
            raise SyncError("InvalidArgument", f"timeout must be in seconds, and not {timeout!r}")
        what = f"the ready replicas do not serve {self.version}"
        self._link.await_fleet(lambda: self._link.is_served(self._call), timeout, what)

    def __repr__(self) -> str:
        return f"Update(version={self.version!r})"


@dataclass
class _History:
    """A process may publish several parts of one version, so most of this is kept by place."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    counts: Counter[object] = field(default_factory=Counter)
    pools: dict[object, Pool] = field(default_factory=dict)
    last_whole: str | None = None


_histories: "weakref.WeakKeyDictionary[Link, _History]" = weakref.WeakKeyDictionary()


def publish(
    model: torch.nn.Module
    | Sequence[torch.nn.Module]
    | Mapping[str, Any]
    | Iterable[tuple[str, Any]],
    version: str | int | None = None,
    *,
    dtype: torch.dtype | None = None,
    adapter: str | None = None,
    config: Any = None,
    part: tuple[int, int] | None = None,
    ranks: Mapping[str, tuple[int, int]] | None = None,
    allow_non_finite: bool = False,
) -> Update:
    """Makes these weights the fleet's next version, and returns once they are copied.

    Call it on every rank, with the same version.

    Args:
        model: A module, a state dict, or an iterable of (name, tensor).
        version: A valid label value. The default is publish-1, publish-2 and so on.
        dtype: Casts the weights, but not buffers, or what the model keeps wider than the rest.
        adapter: Sends only a PEFT model's adapter, to be served under this name. Without it, the
            adapter is merged into the weights that are sent.
        config: The Hugging Face config, as an object, dict or path, if `model` has none.
        part: (index, count), where each of several ranks has some of the tensors.
        ranks: (rank, size) for each of "tensor", "pipeline", "data", "context", "expert" and
            "expert_tensor" that the trainer uses, where it cannot be told from `model`.
        allow_non_finite: Publishes NaN and Inf, which are otherwise refused.
    """
    _check_arguments(version, dtype, adapter)
    connection, given = link(), places.given(part, ranks)
    history = _histories.setdefault(connection, _History())
    with history.lock, torch.no_grad():
        source = weights.read(model, adapter, config)
        lane = str(given)
        history.counts[lane] += version is None
        name = f"publish-{history.counts[lane]}" if version is None else str(version)
        history.counts[lane, name] += 1
        pool = history.pools.setdefault((lane, bool(adapter)), Pool(connection.lock))
        share = _Share(source, given, pool)
        failure = share.copy(dtype, check=not allow_non_finite)

        place = share.place or {}
        key = f"{places.run_of(place)}/{history.counts[lane, name]}/{name}"
        base, problem = history.last_whole if adapter else None, str(failure) if failure else None
        info = PartInfo(secrets.token_hex(8), key, 0, place, adapter, base, problem)
        # The other ranks' wait() learns of a failure from a part that has no bytes.
        offer = Offer(info, {}, None) if failure else None
        if share.buffer and not failure:
            table = {"config": source.config, "size": share.buffer.used, "tensors": share.rows}
            offer = Offer(info, table, share.buffer)
            share.buffer.owner, pool.newest = info.id, share.buffer
        call = connection.record(key, offer)
        if failure:
            raise failure
        history.last_whole = history.last_whole if adapter else key
        return Update(connection, call)


def _check_arguments(version: Any, dtype: Any, adapter: Any) -> None:
    fault = None
    if version is not None and version_name(str(version)) != str(version):
        fault = (
            f"{version!r} cannot name a version: use up to 63 letters, digits, '-', '_' and '.',"
            " with a letter or digit at each end, and not 'latest'"
        )
    elif dtype not in _DTYPES:
        fault = f"dtype must be torch.bfloat16, torch.float16 or torch.float32, and not {dtype!r}"
    elif adapter is not None and not (
        isinstance(adapter, str) and re.fullmatch(units.ADAPTER_NAME_PATTERN, adapter[:129])
    ):
        fault = f"{adapter!r} cannot name an adapter: use letters, digits, '-', '_' and '.'"
    if fault:
        raise SyncError("InvalidArgument", fault)


class _Share:
    """What this rank has to copy. A rank with nothing to copy ends with no buffer."""

    def __init__(self, source: weights.Weights, place: Place | None, pool: Pool) -> None:
        self.place = place
        self.buffer: Buffer | None = None
        self.rows: list[list[Any]] = []
        self._source, self._pool = source, pool

    def copy(self, dtype: torch.dtype | None, *, check: bool) -> SyncError | None:
        copier = None
        try:
            for item in self._own_items():
                if not copier:
                    self.buffer = self._pool.claim()
                    copier = Copier(self.buffer, dtype, check=check)
                copier.add(item)
            if not copier and self.place:  # a rank with no tensors still says so
                self.buffer = self._pool.claim()
            if copier:
                copier.finish()
                self.rows = copier.rows
        except SyncError as error:
            if self.buffer and error.problem.reason == "InsufficientMemory":
                self._pool.discard(self.buffer)
            with suppress(SyncError):  # other ranks may be waiting in the stream's collectives
                for _ in self._source.items():
                    pass
            return error
        return None

    def _own_items(self) -> Iterator[weights.Item]:
        items, (rank, world) = self._source.items(), places.in_world()
        head = [*itertools.islice(items, 1)]
        if self._source.tensor_group is not None:
            self.place = places.of_tensor_group(self._source.tensor_group) | (self.place or {})
        elif megatron.is_megatron(each.name for each in head):
            self.place = places.of_megatron() if self.place is None else self.place
            megatron.sizes_for(self._source.config)
        # With a place, this rank's tensors are its own. Without, all ranks have the plain ones.
        placed, groups = self.place is not None, set()
        # A state dict that FSDP has gathered on rank 0 is empty on the others.
        if not (head or self.place or rank):
            raise SyncError("InvalidArgument", "there are no tensors: was the iterator used up?")
        for count, item in enumerate(itertools.chain(head, items)):
            if count == _MAX_TENSORS:
                raise SyncError("InvalidArgument", f"a rank can publish {count} tensors at most")
            if (group := item.local.group) and group not in groups:
                groups.add(group)
                widest = max(groups, key=lambda each: each[1])
                self.place = {**(self.place or {}), "data": [*widest] if placed else [rank, world]}
            if not item.local.is_copy and (group or placed or rank == 0):
                yield item
