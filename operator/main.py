"""Wires kopf, the queue and the reconciler together."""

import logging
import os
from typing import Any

import kopf
import prometheus_client
from kubernetes.client import Configuration

from weightsync.errors import SyncError
from weightsync.operator import metrics
from weightsync.operator.handlers import watches
from weightsync.operator.kube import ApiError, Kube, load_configuration
from weightsync.operator.queue import WorkQueue
from weightsync.operator.reconcile import Reconciler
from weightsync.operator.resource import GROUP
from weightsync.podhttp import base_url

log = logging.getLogger(__name__)
_WORKERS = 16
_STUCK_PASS_SECONDS = 600


def run(kubeconfig: str | None, metrics_port: int, health_port: int) -> None:
    configuration = load_configuration(kubeconfig)
    kube = Kube(configuration)
    try:
        kube.check_access()
    except ApiError as error:
        cause = "the WeightSync CRD is not installed" if error.status == 404 else str(error)
        raise SyncError("InvalidArgument", f"cannot list WeightSyncs: {cause}") from error

    queue = WorkQueue()
    registry, settings = kopf.OperatorRegistry(), _settings()
    watches.register(registry, settings, queue.add)

    @kopf.on.login(registry=registry)
    def log_in(**_: Any) -> kopf.ConnectionInfo:
        return _connection(load_configuration(kubeconfig))  # afresh: the last token has expired

    @kopf.on.probe(registry=registry)
    async def passes(**_: Any) -> str:
        if queue.longest_pass() > _STUCK_PASS_SECONDS:
            raise kopf.PermanentError("a pass is stuck")
        return "ok"

    # A pod's address is of the same family as the API server's Service.
    everywhere = "::" if "[" in configuration.host else "0.0.0.0"
    metrics.queue_depth.set_function(queue.depth)
    try:
        prometheus_client.start_http_server(metrics_port, everywhere)
    except OSError as error:
        raise SyncError(
            "PortTaken", f"cannot serve metrics on port {metrics_port}: {error.strerror}"
        ) from error
    queue.start(Reconciler(kube, queue.add).reconcile, _WORKERS)
    log.info("Watching WeightSyncs at %s", configuration.host)
    # Without this kopf looks up the user's name, which a numeric runAsUser does not have.
    os.environ.setdefault("POD_ID", "weightsync")
    kopf.run(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=True,
        liveness_endpoint=base_url(everywhere, health_port) + "/healthz",
    )


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # it would need to watch CRDs and namespaces
    settings.posting.enabled = False
    # kopf strips its finalizer from all that it watches, so the name must be nobody else's.
    settings.persistence.finalizer = f"{GROUP}/unused"
    settings.watching.connect_timeout = 10
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.networking.request_timeout = 30
    return settings


def _connection(configuration: Configuration) -> kopf.ConnectionInfo:
    header = configuration.get_api_key_with_prefix("BearerToken") or ""
    return kopf.ConnectionInfo(
        server=configuration.host,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        token=header.rpartition(" ")[2] or None,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
    )
