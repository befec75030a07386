"""Draws a profile. pyinstrument's own views are a call tree and a timeline."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape

from briskgate.protocol import Profile

WIDTH = 1400  # pixels, like the next two
ROW = 17
CHARACTER = 6.7
NARROWEST = 0.3


@dataclass
class _Node:
    seconds: float = 0.0
    children: defaultdict[str, "_Node"] = field(default_factory=lambda: defaultdict(_Node))


def folded(profile: Profile) -> str:
    """A line for each stack, with its microseconds: what speedscope and flamegraph.pl read."""
    totals = Counter[str]()
    for frames, seconds in profile.stacks:
        totals[";".join(frames)] += round(seconds * 1e6)
    return "".join(f"{stack} {total}\n" for stack, total in sorted(totals.items()))


def svg(profile: Profile, title: str) -> str:
    """Callers are above their callees. It holds no script: hovering shows a frame's time."""
    root = _Node()
    for frames, seconds in profile.stacks:
        node = root
        root.seconds += seconds
        for frame in frames:
            node = node.children[frame]
            node.seconds += seconds
    boxes = list(_boxes(title, root, 0.0, 0, root.seconds or 1))
    height = (max(depth for depth, _ in boxes) + 1) * ROW
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        'preserveAspectRatio="xMinYMin" font-family="monospace" font-size="11">\n'
        + "".join(box for _, box in boxes)
        + "</svg>\n"
    )


def _boxes(name: str, node: _Node, x: float, depth: int, total: float) -> Iterator[tuple[int, str]]:
    width = (node.seconds / total if depth else 1) * WIDTH
    y = depth * ROW
    hue = (10 if "(briskgate/" in name else 190) + zlib.crc32(name.encode()) % 40
    room = int((width - 6) / CHARACTER)
    label = escape(name[:room]) if room > 2 else ""
    share = node.seconds / total
    yield (
        depth,
        f"<g><title>{escape(name)}: {node.seconds * 1e3:,.0f} ms, {share:.1%}</title>"
        f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{ROW - 1}" stroke="white" '
        f'stroke-width="0.4" fill="hsl({hue},80%,75%)"/>'
        f'<text x="{x + 3:.1f}" y="{y + 12}">{label}</text></g>\n',
    )
    for child_name, child in sorted(node.children.items(), key=lambda item: -item[1].seconds):
        if (child_width := child.seconds / total * WIDTH) >= NARROWEST:
            yield from _boxes(child_name, child, x, depth + 1, total)
        x += child_width
