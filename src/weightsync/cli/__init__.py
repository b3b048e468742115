"""The `weightsync` command."""
