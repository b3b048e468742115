"""Sizes, durations and names as Kubernetes users write them."""

import re

# The CRD uses these patterns too, so they keep to what RE2 knows.
SIZE_PATTERN = r"^[0-9]{1,12}(Ki|Mi|Gi|k|M|G)?$"
DURATION_PATTERN = r"^([0-9]{1,6}(h|m|s)){1,3}$"
# No colon: SGLang reads a model's name as BASE:ADAPTER.
ADAPTER_NAME_PATTERN = r"^[A-Za-z0-9][-A-Za-z0-9_./]{0,127}$"
DEFAULT_BUCKET = "128Mi"
DEFAULT_TIMEOUT = "10m"
_FACTORS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def bucket_bytes(text: str) -> int:
    if not re.fullmatch(SIZE_PATTERN, text):
        raise ValueError(f"{text!r} is not a size such as 128Mi or 1Gi")
    unit = text.lstrip("0123456789")
    size = int(text.removesuffix(unit)) * _FACTORS[unit]
    if not 1 << 10 <= size <= 16 << 30:
        raise ValueError(f"a bucket of {text} is not between 1Ki and 16Gi")
    return size


def seconds(text: str) -> float:
    if not re.fullmatch(DURATION_PATTERN, text):
        raise ValueError(f"{text!r} is not a duration such as 90s, 10m or 1h30m")
    total = sum(int(count) * _SECONDS[unit] for count, unit in re.findall(r"(\d+)(\w)", text))
    if not 5 <= total <= 24 * 3600:
        raise ValueError(f"a timeout of {text} is not between 5s and 24h")
    return float(total)
