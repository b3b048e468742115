"""WeightSync gets model weights from trainers into running inference pods.

The public interface is the names below, the `weightsync` command and the WeightSync resource.
Every module below this package is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from weightsync.errors import SyncError

if TYPE_CHECKING:
    from weightsync.trainer.publish import publish
    from weightsync.trainer.rollouts import rollouts

__version__ = "0.1.0"
__all__ = ["SyncError", "__version__", "publish", "rollouts"]


def __getattr__(name: str) -> Any:
    """The operator has no torch, so these are imported when first used."""
    if name in ("publish", "rollouts"):
        return getattr(importlib.import_module(f"weightsync.trainer.{name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
