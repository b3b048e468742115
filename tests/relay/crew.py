"""Drives real jobs through a relay as the operator would, with no cluster."""

import dataclasses
import itertools
import threading

from weightsync.contract import Member, RelayOrder, Route, SourceOrder, UpdateOrder
from weightsync.operator.fanout import Site, fan_out
from weightsync.operator.job_client import JobClient
from weightsync.operator.pods import Container


class Hand:
    """One job, and the engine beside it if it has one."""

    def __init__(self, identity, engine="vllm", url="", api_key=None, name=None):
        self.name = name or f"{identity.host}:{identity.port}"
        self.engine, self.member = engine, Member(self.name, self.name, url, 1, api_key)
        self._news = threading.Condition()
        container = Container("default", self.name, "main", self.name, identity.host)
        self.client = JobClient(container, identity, self._wake)
        self.address = self.client.address.for_peers()  # a test may put something in between

    def _wake(self, delay):
        with self._news:
            self._news.notify_all()

    def wait_for(self, look, seconds=300):
        with self._news:
            found = self._news.wait_for(
                lambda: self.client.latest and look(self.client.latest), seconds
            )
        assert found, f"{self.name} is stuck at {self.client.latest}"
        return found

    def take(self, folder, keep=()):
        """As the source: returns the version in `folder`, once the job holds it."""
        order = SourceOrder(str(folder), None, {each.digest: each.name for each in keep})
        self.client.follow(order)
        return self.wait_for(lambda s: s.source and s.source.order == order and s.source.chosen)

    def report(self, attempt):
        return self.wait_for(
            lambda s: (last := s.relay.last) and last.order.attempt == attempt and last
        )

    @property
    def held(self):
        return [each.name for each in self.client.latest.relay.held]


attempts = itertools.count(1)


def order(version, takers, feeders, *, base=None, timeout=120, **options):
    """Returns the attempt. Feeders come in the order of preference."""
    attempt, hands = next(attempts), {each.name: each for each in (*takers, *feeders)}
    ranks = {Site(each.name): (rank,) for rank, each in enumerate(feeders)}
    paths = fan_out([Site(each.name) for each in takers], ranks)
    update = UpdateOrder(attempt, 0, version, "Keep", timeout, base, adapter_name="policy")
    for hand in takers:
        routes = [
            Route([hands[key].address for key in path.parents], path.depth)
            for path in paths[hand.name]
        ]
        stagers = {hand.name: hand.client.address} if hand.engine == "vllm" else {}
        own = dataclasses.replace(update, stagers=stagers)
        settings = {
            "retain": 2,
            "bucket_bytes": 128 << 20,
            "load": bool(hand.member.url),
            **options,
        }
        hand.client.relay(RelayOrder(own, hand.engine, hand.member, routes, **settings))
    return attempt


def relay(version, takers, feeders, **options):
    attempt = order(version, takers, feeders, **options)
    return [hand.report(attempt) for hand in takers]


def problem_of(report):
    return next((each.problem for each in report.outcomes.values()), None)
