"""Draws the README's chart."""

from pathlib import Path

_BARS = {
    "group_per_server_seconds": "One group per server",
    "save_and_download_seconds": "Save, then each downloads",
    "per_tensor_gloo_seconds": "gloo broadcast, per tensor",
    "bucketed_gloo_seconds": "gloo broadcast, in buckets",
    "one_copy": "One copy over one link",
    "full_seconds": "Relay, the whole model",
    "delta_seconds": "Relay, one training step",
}
_TITLE = "SmolLM2-135M to 8 pods over 200 Mbit/s links, on a CPU"
_LEFT, _WIDTH, _ROW = 200, 400, 28


def draw(figures: dict[str, float], one_copy: float, path: Path) -> None:
    seconds = {label: (figures | {"one_copy": one_copy})[key] for key, label in _BARS.items()}
    shapes = [f'<text x="12" y="24" font-weight="bold">{_TITLE}</text>']
    for row, (label, value) in enumerate(seconds.items()):
        top, width = 40 + row * _ROW, _WIDTH * value / max(seconds.values())
        colour = "#0969da" if label.startswith("Relay") else "#afb8c1"
        shapes += [
            f'<text x="{_LEFT - 8}" y="{top + 15}" text-anchor="end">{label}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{width:.1f}" height="20" fill="{colour}"/>',
            f'<text x="{_LEFT + width + 6:.1f}" y="{top + 15}">{value:.3g} s</text>',
        ]
    size = f'width="{_LEFT + _WIDTH + 64}" height="{48 + len(seconds) * _ROW}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    path.write_text("\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))
