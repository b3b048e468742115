"""build/bench.json, to which each benchmark adds its figures. As a program, it checks the bars."""

import json
import operator
import sys

from hack import lab

PATH = lab.REPO / "build/bench.json"
BARS = {
    "publish_stall_vs_copy": (operator.le, 1.5),
    "merge_memory_vs_bound": (operator.le, 1),
    "broadcast_vs_bare_collective": (operator.le, 1.1),
    "full_16_vs_one_copy": (operator.le, 1.25),
    "source_egress_copies": (operator.le, 1.1),
    "delta_8_speedup_vs_one_copy": (operator.ge, 8),
    "delta_size_vs_xor_zstd": (operator.ge, 2),
    "pause_vs_local_load": (operator.le, 1.2),
    "operator_vs_direct": (operator.le, 1.1),
    "staged_copies": (operator.le, 1.2),
}


def rounded(figures):
    if isinstance(figures, dict):
        return {key: rounded(each) for key, each in figures.items()}
    return round(figures, 4) if isinstance(figures, float) else figures


def recorded() -> dict:
    return json.loads(PATH.read_text()) if PATH.exists() else {}


def record(figures: dict) -> None:
    PATH.parent.mkdir(exist_ok=True)
    PATH.write_text(json.dumps(recorded() | rounded(figures), indent=2) + "\n")
    print(json.dumps(rounded({key: each for key, each in figures.items() if key in BARS})))


def main() -> None:
    figures, missed = recorded(), []
    for key, (holds, bar) in BARS.items():
        sign = "<=" if holds is operator.le else ">="
        print(f"{key:30} {figures.get(key, 'missing'):>8}  {sign} {bar}")
        missed += [] if key in figures and holds(figures[key], bar) else [key]
    if missed:
        sys.exit(f"error: {', '.join(missed)} missed the bar; build/bench.json has the details")


if __name__ == "__main__":
    main()
