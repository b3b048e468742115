"""Checkpoints as trainers leave them on disk."""
