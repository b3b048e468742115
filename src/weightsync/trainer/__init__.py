"""What runs in the trainer's own process. It needs only torch, numpy and requests."""
