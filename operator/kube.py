"""The calls that the operator makes to the API server, in plain JSON and each with a deadline."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import urllib3
from kubernetes import client, config
from kubernetes.stream import stream

from weightsync.errors import SyncError
from weightsync.operator.events import Event
from weightsync.operator.pods import Container, Json
from weightsync.operator.resource import GROUP, KIND, PLURAL, VERSION, Metadata, Status

_TIMEOUT_SECONDS = 20
_MANAGER = "weightsync"
_MAX_EXEC_OUTPUT = 1 << 16


class ApiError(Exception):
    """`status` is 0 if the API server gave no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def load_configuration(kubeconfig: str | None) -> client.Configuration:
    """Never falls back to ~/.kube/config: an operator must not start on a cluster by accident."""
    configuration = client.Configuration()
    try:
        if kubeconfig:
            config.load_kube_config(kubeconfig, client_configuration=configuration)  # type: ignore[no-untyped-call]
        else:
            config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
    except Exception as error:  # the loaders pass on whatever YAML and the file system raise
        where = (
            f"cannot use {kubeconfig}" if kubeconfig else "not in a cluster, and no --kubeconfig"
        )
        # A parser's message may quote the file, which holds credentials.
        cause = (
            error
            if isinstance(error, config.ConfigException)
            else "it cannot be read as a kubeconfig"
        )
        raise SyncError("InvalidArgument", f"{where}: {cause}") from error
    configuration.connection_pool_maxsize = 64
    return configuration


class Kube:
    def __init__(self, configuration: client.Configuration) -> None:
        self._configuration = configuration
        shared = client.ApiClient(configuration)
        self._core, self._apps = client.CoreV1Api(shared), client.AppsV1Api(shared)
        self._custom = client.CustomObjectsApi(shared)

    def check_access(self) -> None:
        _call(self._custom.list_cluster_custom_object, GROUP, VERSION, PLURAL, limit=1)

    def get_resource(self, namespace: str, name: str) -> Json | None:
        method = self._custom.get_namespaced_custom_object
        return _find(method, GROUP, VERSION, namespace, PLURAL, name)

    def get_secret(self, namespace: str, name: str) -> Json | None:
        return _find(self._core.read_namespaced_secret, name, namespace)

    def get_node(self, name: str) -> Json | None:
        return _find(self._core.read_node, name)

    def set_finalizers(self, metadata: Metadata, finalizers: list[str]) -> Json:
        body = {
            "metadata": {"resourceVersion": metadata.resource_version, "finalizers": finalizers}
        }
        return _call(
            self._custom.patch_namespaced_custom_object,
            *(GROUP, VERSION, metadata.namespace, PLURAL, metadata.name, body),
            _content_type="application/merge-patch+json",
        )

    def write_status(self, metadata: Metadata, status: Status) -> Json:
        """Fails with 409 if the resource has changed since it was read."""
        body = {
            "apiVersion": f"{GROUP}/{VERSION}",
            "kind": KIND,
            "metadata": {"name": metadata.name, "resourceVersion": metadata.resource_version},
            "status": status.to_json(),
        }
        return _call(
            self._custom.replace_namespaced_custom_object_status,
            *(GROUP, VERSION, metadata.namespace, PLURAL, metadata.name, body),
        )

    def post_event(self, about: Metadata, event: Event) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        involved = {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "uid": about.uid}
        body = {
            "metadata": {"generateName": f"{about.name}-"},
            "involvedObject": {**involved, "namespace": about.namespace, "name": about.name},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message,
            "source": {"component": _MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with suppress(ApiError):  # status says the same, so a lost Event must not stop a pass
            _call(self._core.create_namespaced_event, about.namespace, body)

    def list_pods(self, namespace: str, selector: str, limit: int | None = None) -> list[Json]:
        found = _call(
            self._core.list_namespaced_pod, namespace, label_selector=selector, limit=limit
        )
        return list(found["items"])

    def patch_pod(self, namespace: str, name: str, patch: Json, *, status: bool = False) -> None:
        # A strategic merge changes one condition, where a JSON merge would replace them all.
        method = (
            self._core.patch_namespaced_pod_status if status else self._core.patch_namespaced_pod
        )
        _call(
            method, name, namespace, patch, _content_type="application/strategic-merge-patch+json"
        )

    def evict(self, namespace: str, name: str, uid: str) -> None:
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name},
            "deleteOptions": {"preconditions": {"uid": uid}},
        }
        _call(self._core.create_namespaced_pod_eviction, name, namespace, body)

    def list_deployments(self, namespace: str, selector: str) -> list[Json]:
        return list(
            _call(self._apps.list_namespaced_deployment, namespace, label_selector=selector)[
                "items"
            ]
        )

    def apply_deployment(self, body: Json, *, exists: bool) -> None:
        """Unless it `exists`, this fails with 409 rather than take over someone else's."""
        namespace, name = body["metadata"]["namespace"], body["metadata"]["name"]
        if not exists and _find(self._apps.read_namespaced_deployment, name, namespace):
            raise ApiError(409, "a Deployment of that name exists, and is not this resource's")
        _call(
            self._apps.patch_namespaced_deployment,
            *(name, namespace, body),
            field_manager=_MANAGER,
            force=True,
            _content_type="application/apply-patch+yaml",
        )

    def delete_deployment(self, namespace: str, name: str) -> None:
        _call(self._apps.delete_namespaced_deployment, name, namespace)

    def execute(
        self, container: Container, command: list[str], stdin: bytes, timeout: float
    ) -> tuple[str, str]:
        """Returns the ends of standard output and of everything else that was said."""
        # stream() rewires the client that it is given, so it gets one of its own.
        with client.ApiClient(self._configuration) as private:
            try:
                session = stream(
                    client.CoreV1Api(private).connect_get_namespaced_pod_exec,
                    *(container.pod, container.namespace),
                    container=container.name,
                    command=command,
                    **dict.fromkeys(("stdin", "stdout", "stderr"), True),
                    _preload_content=False,
                )
            except client.ApiException as error:
                raise ApiError(0, str(error.reason).partition("-+-+-")[0]) from error
            try:
                return _converse(session, stdin, timeout)
            except Exception as error:  # websocket and TLS errors have no common parent
                raise ApiError(0, f"the exec broke off: {error}") from error
            finally:
                session.close()


def _converse(session: Any, stdin: bytes, timeout: float) -> tuple[str, str]:
    deadline, output, errors = time.monotonic() + timeout, "", ""
    session.sock.settimeout(timeout)
    with suppress(OSError):  # a command that could not start says why on the error channel
        session.write_stdin(stdin)
    while session.is_open() and time.monotonic() < deadline:
        session.update(timeout=1)
        output = (output + session.read_stdout(timeout=0))[-_MAX_EXEC_OUTPUT:]
        errors = (errors + session.read_stderr(timeout=0))[-_MAX_EXEC_OUTPUT:]
    with suppress(ValueError, KeyError):
        errors = errors or json.loads(session.read_channel(3))["message"]
    return output, errors


def _find(method: Callable[..., Any], *arguments: Any) -> Json | None:
    try:
        return _call(method, *arguments)
    except ApiError as error:
        if error.status == 404:
            return None
        raise


def _call(method: Callable[..., Any], *arguments: Any, **options: Any) -> Json:
    try:
        response = method(
            *arguments, **options, _preload_content=False, _request_timeout=_TIMEOUT_SECONDS
        )
        status, body = response.status, response.data
    except client.ApiException as error:
        status, body = error.status or 0, error.body or error.reason
    except urllib3.exceptions.HTTPError as error:
        raise ApiError(0, f"the API server does not answer: {error}") from error
    if 200 <= status < 300:
        return dict(json.loads(body))
    message = str(body)
    with suppress(ValueError, KeyError, TypeError):
        message = json.loads(body)["message"]
    raise ApiError(status, message[:1000])
