import argparse
from pathlib import Path

from .engine import Engine
from .server import Server

parser = argparse.ArgumentParser()
parser.add_argument("model", type=Path)
parser.add_argument("--host", required=True)
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--no-transfer", action="store_true", help="as if a flag were missing")
options = parser.parse_args()
engine = Engine(options.model, backend=None if options.no_transfer else "nccl")
Server(engine, options.host, options.port).serve_forever()
