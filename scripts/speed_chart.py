"""Draws the README's chart from the first table of docs/performance.md, so that the two agree."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
PANELS = {  # each one's title, and its column in the table
    "Tokens/s, over ik_llama.cpp's (more is better)": 3,
    "Time to the first token, over its (less is better)": 4,
}


def read_races() -> list[list[str]]:
    """The rows that were raced against the fastest peer."""
    lines = (DOCS / "performance.md").read_text().splitlines()
    start = next(index for index, line in enumerate(lines) if line.startswith("|---")) + 1
    table = lines[start : lines.index("", start)]
    rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table]
    return [row for row in rows if row[3]]


def main() -> None:
    races = read_races()
    figure = Figure(figsize=(12, 4), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (title, column) in zip(panels, PANELS.items(), strict=True):
        ratios = [float(row[column]) for row in races]
        bars = axes.barh([row[0] for row in races], ratios, color="#0b6bcb")
        axes.bar_label(bars, [f"{row[column]}x" for row in races], padding=5)
        axes.axvline(1, color="#6b7280", linestyle=":")
        axes.set(
            title=title, xticks=[1], xticklabels=["ik_llama.cpp"], xlim=(0, 1.15 * max(1, *ratios))
        )
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()
