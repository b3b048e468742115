"""The `push` command."""

import ipaddress
import os
import re
from collections.abc import Callable
from contextlib import closing
from typing import Annotated, Literal, TypeVar
from urllib.parse import urlsplit

import typer
from rich.filesize import decimal

from weightsync import units
from weightsync.cli import console
from weightsync.cli.checkpoints import CheckpointPath, ConfigPath, newest_version
from weightsync.contract import Backend, InFlight, UpdateReport
from weightsync.engines import DRIVERS
from weightsync.engines.routes import checked_api_key
from weightsync.errors import SyncError
from weightsync.torchjobs.push import Push

_Value = TypeVar("_Value")


def push(
    path: CheckpointPath,
    urls: Annotated[
        list[str],
        typer.Argument(metavar="URL...", help="Engines, as http://HOST:PORT.", show_default=False),
    ],
    engine: Annotated[
        Literal["vllm", "sglang", "swift"],
        typer.Option(help="What the URLs run.", show_default=False),
    ],
    backend: Annotated[
        Backend, typer.Option(help="gloo needs no GPU, and works with SGLang.")
    ] = "nccl",
    in_flight: Annotated[
        InFlight | None,
        typer.Option(
            case_sensitive=False,
            help="What happens to running requests.",
            show_default="Keep; for swift, Drain",
        ),
    ] = None,
    adapter_name: Annotated[
        str, typer.Option(help="The name by which requests ask for a LoRA adapter.")
    ] = "default",
    bucket_size: Annotated[
        str, typer.Option(help="Bytes in one broadcast.")
    ] = units.DEFAULT_BUCKET,
    timeout: Annotated[
        str, typer.Option(help="The longest the update may take.")
    ] = units.DEFAULT_TIMEOUT,
    address: Annotated[
        str | None,
        typer.Option(
            help="This machine's IP address, as the engines reach it. Found if not given."
        ),
    ] = None,
    config: ConfigPath = None,
) -> None:
    """Load a checkpoint or a LoRA adapter into running engines, with no Kubernetes.

    If the engines need an API key, put it in WEIGHTSYNC_API_KEY.
    """
    driver, key = DRIVERS[engine], os.environ.get("WEIGHTSYNC_API_KEY")
    if backend not in driver.backends:
        raise SyncError("InvalidArgument", f"--backend: {engine} cannot use {backend}")
    if in_flight and in_flight not in driver.in_flight_modes:
        raise SyncError("InvalidArgument", f"--in-flight: {engine} has no {in_flight} mode")
    if not re.fullmatch(units.ADAPTER_NAME_PATTERN, adapter_name):
        raise SyncError("InvalidArgument", "--adapter-name: use letters, digits and - _ . /")
    api_key = _parsed("WEIGHTSYNC_API_KEY", checked_api_key, key) if key else None
    engines = [*dict.fromkeys(_parsed("URL", _base_url, url) for url in urls)]
    bucket_bytes = _parsed("--bucket-size", units.bucket_bytes, bucket_size)
    seconds = _parsed("--timeout", units.seconds, timeout)
    address = address and str(_parsed("--address", ipaddress.ip_address, address))
    version = newest_version(path, config)
    with closing(Push(engines, engine, bucket_bytes, seconds, address, backend, api_key)) as group:
        for url, facts in group.facts.items():
            if facts.warning:
                console.warn(f"{url}: {facts.warning}")
        try:
            with console.progress_bar(f"Sending {version.name}") as progress:
                report = group.update(version, in_flight, progress, adapter_name)
        except KeyboardInterrupt:
            console.error("interrupted: engines may be paused and half loaded until this is redone")
            raise
    _print_report(report, can_pause=driver.can_pause)


def _print_report(report: UpdateReport, *, can_pause: bool) -> None:
    version = report.order.version
    for url, outcome in report.outcomes.items():
        if outcome.result == "Updated":
            pause = f"{'paused' if can_pause else 'loaded in'} {outcome.pause_seconds:.2f} s"
            print(f"{url} serves {version.name}: {outcome.evidence}, {pause}")
            continue
        state = "is unchanged"
        if outcome.result == "Failed":
            state = "is left paused" if can_pause else "may serve wrong weights"
            state += f" until a push {'' if version.adapter else 'of whole weights '}succeeds"
        cause = outcome.problem.message if outcome.problem else "another engine could not take part"
        console.error(f"{url} {state}: {cause}")
    if any(outcome.result != "Updated" for outcome in report.outcomes.values()):
        raise typer.Exit(1)
    seconds = report.transfer_seconds or report.seconds
    print(f"Sent {decimal(report.bytes)} in {seconds:.2f} s ({version.digest})")


def _parsed(what: str, parse: Callable[[str], _Value], text: str) -> _Value:
    try:
        return parse(text)
    except ValueError as error:
        raise SyncError("InvalidArgument", f"{what}: {error}") from error


def _base_url(text: str) -> str:
    """Also takes HOST:PORT, and the /v1 address that OpenAI clients are given."""
    parts = urlsplit(text if "://" in text else f"http://{text}")
    if parts.username or parts.password:
        raise ValueError("it must not hold a user name or password")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{text!r} is not like http://HOST:PORT")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
