"""Ways in which a sender joins an engine's process group."""
