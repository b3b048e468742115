"""WeightSync gets model weights from trainers into running inference pods.

The public interface is the `weightsync` command and the WeightSync resource. Every module below
this package is private.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
