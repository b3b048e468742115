"""The `operator` command."""

import logging
from typing import Annotated

import typer


def operator(
    kubeconfig: Annotated[
        str | None,
        typer.Option(
            envvar="KUBECONFIG",
            help="For running outside a cluster. Pod addresses must be reachable from here.",
        ),
    ] = None,
    metrics_port: Annotated[int, typer.Option(min=1, max=65535, help="Serves /metrics.")] = 9090,
    health_port: Annotated[int, typer.Option(min=1, max=65535, help="Serves /healthz.")] = 8081,
    verbose: Annotated[bool, typer.Option("--verbose", help="Log every pass.")] = False,
) -> None:
    """Run the operator."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("weightsync").setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # its retries end in an error of ours
    from weightsync.operator.main import run  # the Kubernetes libraries are slow to import

    run(kubeconfig, metrics_port, health_port)
