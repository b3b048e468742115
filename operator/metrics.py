"""What /metrics serves. A resource's series go away with it."""

from prometheus_client import Counter, Gauge, Histogram

from weightsync.operator.queue import Key
from weightsync.operator.resource import Status

_RESOURCE = ("namespace", "name")
_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)

_replicas = Gauge("weightsync_replicas", "Rollout pods found.", _RESOURCE)
_updated = Gauge("weightsync_updated_replicas", "Pods that serve the target.", _RESOURCE)
_updates = Counter("weightsync_updates", "Updates of a group.", (*_RESOURCE, "outcome"))
_bytes = Counter("weightsync_sent_bytes", "Bytes sent.", _RESOURCE)
_duration = Histogram(
    "weightsync_update_seconds", "Time of a successful update.", _RESOURCE, buckets=_SECONDS
)
_pause = Histogram(
    "weightsync_pause_seconds", "Longest pause in a successful update.", _RESOURCE, buckets=_SECONDS
)
queue_depth = Gauge("weightsync_queue_depth", "Resources that wait for a pass.")


def record(key: Key, before: Status, after: Status) -> None:
    _replicas.labels(*key).set(after.replicas)
    _updated.labels(*key).set(after.updated_replicas)
    counted = {update.attempt for update in before.history}
    for update in after.history:
        if update.attempt not in counted:
            _updates.labels(*key, update.outcome).inc()
            _bytes.labels(*key).inc(update.bytes)
            if update.outcome == "Updated":
                _duration.labels(*key).observe(update.seconds)
                _pause.labels(*key).observe(update.longest_pause)


def forget(key: Key) -> None:
    for metric in (_replicas, _updated, _updates, _bytes, _duration, _pause):
        metric.remove_by_labels(dict(zip(_RESOURCE, key, strict=True)))
