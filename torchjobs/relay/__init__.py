"""Relay: jobs pass a version from pod to pod, and each loads its own engine from a staged copy."""
