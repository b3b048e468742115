"""Engine drivers: one per protocol, HTTP only, shared by the operator and jobs."""

from weightsync.engines.base import Engine
from weightsync.engines.sglang import Sglang
from weightsync.engines.swift import Swift
from weightsync.engines.vllm import Vllm

DRIVERS: dict[str, type[Engine]] = {"vllm": Vllm, "sglang": Sglang, "swift": Swift}
