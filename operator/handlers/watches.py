"""Turns every event on a WeightSync, or on a pod that opts in, into a request for a pass."""

from collections.abc import Callable
from typing import Any

import kopf

from weightsync.operator.queue import Key
from weightsync.operator.resource import GROUP, NAME_LABEL, PLURAL, VERSION


def register(
    registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings, enqueue: Callable[[Key], None]
) -> None:
    settings.watching.label_selectors["v1", "pods"] = NAME_LABEL

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def resource_changed(namespace: str | None, name: str | None, **_: Any) -> None:
        if namespace and name:
            enqueue((namespace, name))

    @kopf.on.event("v1", "pods", registry=registry)
    async def pod_changed(namespace: str | None, labels: kopf.Labels, **_: Any) -> None:
        if namespace and (name := labels.get(NAME_LABEL)):
            enqueue((namespace, name))
