"""Draw throughput by workload and server as an SVG bar chart.

python -m benchmarks.chart benchmarks/results/gpu.json docs/throughput.svg
"""

import argparse
from collections import Counter
from html import escape
from pathlib import Path

from benchmarks.results import US, Row, columns, pairs, read, without_floods

WIDTH, LEFT, RIGHT, TOP = 760, 100, 130, 78
BAR, GAP = 18, 14
OURS, OTHERS = ["#1f6feb", "#8cb8f7", "#54c5c0"], ["#8c959f", "#c4cbd3"]


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(content)}</text>'


def bar(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:.1f}" height="{height:g}" fill="{colour}"/>'


def main_columns(rows: list[Row]) -> list[str]:
    """Return loraplex and its peers, in each format in which both ran several workloads."""
    counts = Counter(row.column for row in rows)
    names = [name for name in columns(rows) if counts[name] >= min(2, max(counts.values()))]
    compared = {name for pair in pairs(names) if not pair[1].startswith(US) for name in pair}
    return [name for name in names if name in compared] or names


def draw(rows: list[Row]) -> str:
    names = columns(rows)
    peers = {ours: theirs for ours, theirs in pairs(names) if not theirs.startswith(US)}
    ours = sum(name.startswith(US) for name in names)
    colours = [OURS[i % len(OURS)] for i in range(ours)]
    colours += [OTHERS[i % len(OTHERS)] for i in range(len(names) - ours)]
    found = {row.key: row for row in rows}
    scale = (WIDTH - LEFT - RIGHT) / max(row.result.tokens_per_second for row in rows)
    title = f"Output tokens a second on {' and '.join(dict.fromkeys(r.hardware for r in rows))}"

    shapes = [text(16, 28, title, 'font-size="16" font-weight="600"')]
    x = LEFT
    for name, colour in zip(names, colours, strict=True):
        shapes += [bar(x, 46, 12, 12, colour), text(x + 18, 57, name)]
        x += 40 + 7 * len(name)
    y = TOP
    for workload in dict.fromkeys(row.key[1] for row in rows):
        shapes.append(text(LEFT - 10, y + 13, workload, 'text-anchor="end" font-weight="600"'))
        for name, colour in zip(names, colours, strict=True):
            if (row := found.get((name, workload))) is None:
                continue
            rate = row.result.tokens_per_second
            label = f"{rate:,.0f}"
            theirs = found.get((peers.get(name, ""), workload))
            if theirs and theirs.sitting == row.sitting:
                label += f" ({rate / theirs.result.tokens_per_second:.2f}\N{MULTIPLICATION SIGN})"
            shapes.append(bar(LEFT, y, rate * scale, BAR - 2, colour))
            shapes.append(text(round(LEFT + rate * scale + 6), y + 13, label))
            y += BAR
        y += GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" role="img"'
            f' viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="13" fill="#1f2328">',
            f"<title>{escape(title)}</title>",
            bar(0, 0, WIDTH, y, "#ffffff"),
            *shapes,
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("svg", type=Path)
    parser.add_argument("--columns", nargs="+", help="default: those that have a peer")
    options = parser.parse_args()
    if options.svg.suffix != ".svg":
        parser.error("the last argument is the .svg file to write")
    if not (rows := without_floods(read(options.results))):
        parser.error("the results hold no workload that measures throughput")
    names = options.columns or main_columns(rows)
    if unknown := set(names) - set(columns(rows)):
        parser.error(f"no column is named {unknown.pop()!r}; choose from {columns(rows)}")
    rows = [row for row in rows if row.column in names]
    ours = {row.key[1] for row in rows if row.column.startswith(US)}
    rows = [row for row in rows if row.key[1] in ours] or rows
    options.svg.write_text(draw(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
