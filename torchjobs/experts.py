"""Checks a mixture of experts, which an engine stacks into a few parameters.

An engine counts such a parameter as loaded once any one expert has been written to it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from weightsync.manifest import TensorSpec

# An engine's stacked parameters, and the checkpoint tensors that each is made of.
STACKS = {"w13_weight": r"gate_up_proj|gate_proj|up_proj|w[13]", "w2_weight": r"down_proj|w2"}
_PART_SETS = (
    {"gate_proj", "up_proj", "down_proj"},
    {"gate_up_proj", "down_proj"},
    {"w1", "w2", "w3"},
)
_EXPERT = re.compile(r"(?P<block>.+)\.experts\.(?:(?P<number>\d+)\.)?(?P<part>[^.]+)(\.weight)?")


def expert_faults(tensors: Mapping[str, TensorSpec], *, gated: bool) -> list[str]:
    """Unless `gated`, the model may have no gate projection at all."""
    blocks: dict[str, dict[str, list[TensorSpec]]] = defaultdict(lambda: defaultdict(list))
    for name, tensor in tensors.items():
        if (match := _EXPERT.fullmatch(name)) and any(match["part"] in each for each in _PART_SETS):
            blocks[match["block"]][match["part"]].append(tensor)
    faults = []
    for block, parts in blocks.items():
        router = tensors.get(f"{block}.gate.weight") or tensors.get(f"{block}.router.weight")
        count = router.shape[0] if router and router.shape else max(map(len, parts.values()))
        needed = max(_PART_SETS, key=lambda each: (len(each & parts.keys()), -len(each)))
        for part in sorted(needed if gated else needed - {"gate_proj", "w3"} | parts.keys()):
            faults += _part_faults(
                f"{block}.experts", part, parts.get(part, []), count, router is not None
            )
    return faults


def _part_faults(
    prefix: str, part: str, given: list[TensorSpec], count: int, certain: bool
) -> list[str]:
    if len(given) == 1 and len(given[0].shape) == 3:  # stacked in the checkpoint too
        if certain and given[0].shape[0] != count:
            return [f"{given[0].name} has {given[0].shape[0]} experts, but the router has {count}"]
        return []
    names = {tensor.name for tensor in given}
    for number in range(min(count, len(names) + 1)):
        if (name := f"{prefix}.{number}.{part}.weight") not in names:
            return [f"the version lacks {name}"]
    if len(names) > count:
        return [f"{prefix} has {len(names)} experts, but the router has {count}"]
    if len({tensor.shape for tensor in given}) > 1:
        return [f"the experts in {prefix} differ in the shape of {part}"]
    return []
