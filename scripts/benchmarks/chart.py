"""The rows as a chart."""

from pathlib import Path

from benchmarks.measure import Row


def draw(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for at, row in enumerate(rows):
        colour = "#c8553d" if row.target and row.ratio < row.target else "#2a7f9e"
        spread = [[row.ratio - row.spread[0]], [row.spread[1] - row.ratio]]
        axes.barh(at, row.ratio - 1, 0.6, left=1, color=colour, xerr=spread, ecolor="#444")
        axes.annotate(f"{row.ratio:.2f}", (max(row.spread[1], 1), at), (6, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(rows)), [f"{row.work}\nagainst {row.peer}" for row in rows], fontsize=8)
    axes.set(xscale="log", title=title, xlabel="Times as fast (red: under its target)", xmargin=0.1)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, facecolor="white")
