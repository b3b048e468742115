"""Reads a rollout's API key from a Secret that has opted in."""

import base64

from weightsync.engines.routes import checked_api_key
from weightsync.errors import SyncError
from weightsync.operator.kube import Kube
from weightsync.operator.resource import NAME_LABEL, Metadata, Rollout


def api_key_of(kube: Kube, metadata: Metadata, rollout: Rollout) -> str | None:
    if (reference := rollout.api_key_secret_ref) is None:
        return None
    secret = kube.get_secret(metadata.namespace, reference.name)
    # One message for both cases, so that it reveals nothing about Secrets that have not opted in.
    if secret is None or secret["metadata"].get("labels", {}).get(NAME_LABEL) != metadata.name:
        message = f"there is no Secret {reference.name} with the label {NAME_LABEL}={metadata.name}"
        raise SyncError("SecretUnavailable", message)
    if reference.key not in secret.get("data", {}):
        raise SyncError("SecretUnavailable", f"Secret {reference.name} has no key {reference.key}")
    try:
        return checked_api_key(
            base64.b64decode(secret["data"][reference.key]).decode(errors="replace")
        )
    except ValueError as error:
        raise SyncError("SecretUnavailable", f"Secret {reference.name}: {error}") from error
