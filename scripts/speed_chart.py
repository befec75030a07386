"""Draws the README's chart from the first table of docs/performance.md, so that the two agree."""

from pathlib import Path

from briskgate.bench.charts import Bar, bar_chart

DOCS = Path(__file__).parents[1] / "docs"
PANELS = {  # each one's heading, and its column in the table
    "Tokens/s (more is better)": 3,
    "Time to the first token (less is better)": 4,
}


def read_races() -> list[list[str]]:
    """The rows that were raced against the fastest peer."""
    lines = (DOCS / "performance.md").read_text().splitlines()
    start = next(index for index, line in enumerate(lines) if line.startswith("|---")) + 1
    table = lines[start : lines.index("", start)]
    rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table]
    return [row for row in rows if row[3]]


def bars(column: int) -> list[Bar]:
    ours = [
        Bar(row[0].replace("†", "*"), float(row[column]), f"{row[column]}x", is_accented=True)
        for row in read_races()
    ]
    return [Bar("ik_llama.cpp", 1, "1x", is_accented=False), *ours]


def main() -> None:
    panels = {heading: bars(column) for heading, column in PANELS.items()}
    title = "Briskgate over ik_llama.cpp (* on random weights)"
    (DOCS / "speed.png").write_bytes(bar_chart(title, panels))


if __name__ == "__main__":
    main()
