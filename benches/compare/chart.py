"""Draws the all-reduce times as SVG: a column of bars for each size."""

from tables import CONTENDERS, Results, duration, size

NAMES_WIDTH, COLUMN_WIDTH, LONGEST_BAR = 190, 142, 76
TOP, ROW_HEIGHT, BAR_HEIGHT = 88, 27, 17
INK, OURS, THEIRS = "#1f2328", "#d1500f", "#9aa4af"


def text(x: float, y: float, words: str, is_bold: bool = False, points: int = 13) -> str:
    weight = ' font-weight="bold"' if is_bold else ""
    return f'<text x="{x:.0f}" y="{y:.0f}" font-size="{points}"{weight}>{words}</text>'


def draw(results: Results) -> str:
    series = {key: results[f"all-reduce {key}"] for key in CONTENDERS}
    columns = list(zip(*series.values(), strict=True))
    width, height = NAMES_WIDTH + COLUMN_WIDTH * len(columns), TOP + ROW_HEIGHT * len(series) + 6
    parts = [
        f'<rect width="{width}" height="{height}" rx="6" fill="white"/>',
        text(12, 26, "All-reduce between two ranks on one host", is_bold=True, points=16),
        text(12, 46, "Time per call; shorter is better. Each size has its own scale."),
    ]
    for row, (key, name) in enumerate(CONTENDERS.items()):
        y, is_ours = TOP + row * ROW_HEIGHT, key.startswith("ours")
        parts.append(text(12, y + 13, name))
        for index, column in enumerate(columns):
            x, seconds = NAMES_WIDTH + index * COLUMN_WIDTH, column[row]["seconds"]
            bar = max(1.0, LONGEST_BAR * seconds / max(it["seconds"] for it in column))
            if row == 0:
                parts.append(text(x, TOP - 10, size(column[row]["bytes"]), is_bold=True))
            box = f'x="{x}" y="{y}" width="{bar:.1f}" height="{BAR_HEIGHT}"'
            parts.append(f'<rect {box} fill="{OURS if is_ours else THEIRS}"/>')
            parts.append(text(x + bar + 5, y + 13, duration(seconds), is_ours, points=12))
    frame = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    style = f'font-family="Helvetica, Arial, sans-serif" fill="{INK}"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {style}>', *parts, "</svg>\n"]
    )
