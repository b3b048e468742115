"""Turns events on a WeightSync, or on a pod that opts in, into requests for a pass."""

from collections.abc import Callable
from typing import Any

import kopf

from weightsync.operator.queue import Key
from weightsync.operator.resource import GROUP, NAME_LABEL, PLURAL, VERSION


def register(
    registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings, enqueue: Callable[[Key], None]
) -> None:
    settings.watching.label_selectors["v1", "pods"] = NAME_LABEL

    seen: dict[Key, object] = {}

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def resource_changed(event: kopf.RawEvent, meta: kopf.Meta, **_: Any) -> None:
        key = meta["namespace"], meta["name"]
        wishes = [meta.get(each) for each in ("uid", "generation", "annotations", "finalizers")]
        if event["type"] != "MODIFIED" or seen.get(key) != wishes:  # else only status has changed
            enqueue(key)
        seen[key] = wishes
        if event["type"] == "DELETED":
            del seen[key]

    @kopf.on.event("v1", "pods", registry=registry)
    async def pod_changed(namespace: str | None, labels: kopf.Labels, **_: Any) -> None:
        if namespace and (name := labels.get(NAME_LABEL)):
            enqueue((namespace, name))
