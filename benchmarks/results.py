"""build/bench.json, to which each benchmark adds its figures."""

import json

from hack import lab


def record(figures: dict) -> None:
    path = lab.REPO / "build/bench.json"
    path.parent.mkdir(exist_ok=True)
    earlier = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(earlier | figures, indent=2) + "\n")
    print("Wrote build/bench.json")
