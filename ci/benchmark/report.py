"""The results as Markdown, and as a chart."""

from collections.abc import Callable, Iterator
from html import escape

from abupdate.progress import format_size
from benchmark.cases import DELTA, RANGE, Results


def _amount(value: float) -> str:
    return format_size(round(value))


_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "download": ("Download", _amount),
    "sent": ("Sent", _amount),
    "requests": ("Requests", "{:.0f}".format),
    "written": ("Written", _amount),
    "written_boot": ("Boot files written", _amount),
    "read": ("Read", _amount),
    "read_boot": ("Boot files read", _amount),
    "seconds": ("Time", "{:.2f} s".format),
    "cpu": ("CPU time", "{:.2f} s".format),
    "memory": ("Memory", _amount),
    "extract_memory": ("Memory of extract", _amount),
    "making": ("Making the delta", "{:.0f} s".format),
    "first_build": ("First build", "{:.0f} s".format),
    "bundle": ("Bundle", _amount),
    "rebuild": ("Rebuild without an image", "{:.1f} s".format),
    "reboot": ("By a reboot", "{:.1f} s".format),
    "live": ("Live", "{:.1f} s".format),
    "commit": ("From reset to commit", "{:.1f} s".format),
}
_RATIOS = [
    ("download", DELTA, "OSTree"),
    ("download", DELTA, "HDiffPatch"),
    ("download", RANGE, "casync"),
    ("written", DELTA, "btrfs send"),
    ("seconds", DELTA, "OSTree"),
    ("cpu", DELTA, "OSTree"),
]


def table(results: Results) -> Iterator[str]:
    columns = {
        name: column for name, column in _COLUMNS.items() if any(name in row for row in results.values())
    }
    yield "| | " + " | ".join(title for title, _ in columns.values()) + " |"
    yield "|---|" + "--:|" * len(columns)
    for tool, row in results.items():
        yield (
            f"| {tool} | "
            + " | ".join(show(row[n]) if n in row else "" for n, (_, show) in columns.items())
            + " |"
        )
    yield ""
    for figure, ours, peer in _RATIOS:
        if figure in results.get(peer, {}):
            ratio = results[ours][figure] / results[peer][figure]
            yield f"- {_COLUMNS[figure][0]} ({ours}): {ratio:.2f} of {peer}'s"
    if DELTA in results:
        status, python = results[DELTA]["status"], results[DELTA]["python"]
        yield f"- status: {status * 1000:.0f} ms, {status / python:.1f} times the start of a bare Python"


def chart(cases: dict[str, Results]) -> str:
    """For each case, bars of the bytes downloaded and written, each panel to its own scale."""
    shapes, top = [], 0
    for title, results in cases.items():
        rows = {tool: row for tool, row in results.items() if tool != "The whole release"}
        shapes.append(f'<text x="8" y="{top + 22}" font-weight="bold">{escape(title)}</text>')
        for left, figure in ((140, "download"), (470, "written")):
            shapes.append(f'<text x="{left}" y="{top + 42}" fill="#555">{_COLUMNS[figure][0]}</text>')
            most = max(row.get(figure, 0) for row in rows.values())
            for number, (tool, row) in enumerate(rows.items()):
                y = top + 50 + 20 * number
                if figure == "download":
                    shapes.append(f'<text x="8" y="{y + 12}">{escape(tool)}</text>')
                if figure in row:
                    width, colour = (
                        max(1, round(240 * row[figure] / most)),
                        "#c51a4a" if tool in (DELTA, RANGE) else "#999",
                    )
                    shapes.append(f'<rect x="{left}" y="{y}" width="{width}" height="15" fill="{colour}"/>')
                    shapes.append(f'<text x="{left + width + 6}" y="{y + 12}">{_amount(row[figure])}</text>')
        top += 58 + 20 * len(rows)
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="790" height="{top}" '
    start += 'font-family="sans-serif" font-size="13">'
    return "\n".join([start, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
