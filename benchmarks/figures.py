"""Draws the plots of `docs/performance.md` from that page's own tables, so the two agree.

python -m benchmarks.figures
"""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def table(corner):
    """The table whose first cell is `corner`, as a dict for each row."""
    lines = (DOCS / "performance.md").read_text().splitlines()
    lines = itertools.dropwhile(lambda line: not line.startswith(f"| {corner} |"), lines)
    names, _, *rows = (
        [cell.strip().replace("−", "-") for cell in line.split("|")[1:-1]]
        for line in itertools.takewhile(bool, lines)
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


def bars(ax, labels, values, even, title):
    """Each bar starts at `even`, where neither side wins."""
    gains = np.subtract(values, even)
    drawn = ax.barh(labels, gains, left=even, color=np.where(gains < 0, "tab:red", "tab:blue"))
    ax.bar_label(drawn, [f"{value:.2f}" for value in values], padding=2, fontsize=8)
    ax.axvline(even, color="black", linewidth=0.8)
    ax.margins(0.15, 0.02)
    ax.invert_yaxis()
    ax.set_title(title, fontsize=10)
    ax.spines[["top", "right"]].set_visible(False)


def quality(left, right):
    rows = table("Task")
    gains = [float(row["Ensemble's NLL"]) - float(row["`fit`'s NLL"]) for row in rows]
    bars(left, [row["Task"] for row in rows], gains, 0, "The ensemble's NLL less fit's, in nats")
    costs = [1 / float(row["Time / the ensemble's"]) for row in rows]
    bars(right, [row["Task"] for row in rows], costs, 1, "The ensemble's CPU time over fit's")


def speed(left, right):
    gains = {f"{row['Batch']}: five members' step": row["Speed-up"] for row in table("Batch")}
    for row, work in itertools.product(table("Network"), ("Train", "Predict many")):
        gains[f"{row['Network']}: {work.lower()}"] = row[work]
    bars(left, list(gains), list(map(float, gains.values())), 1, "Speed-up over the fastest peer")
    gains = {
        f"{kind.lower()} {name}": float(gain)
        for kind in ("Dense", "Depthwise")
        for name, gain in table(kind)[-1].items()
        if name != kind
    }
    bars(right, list(gains), list(gains.values()), 1, "Over PyTorch, with gradients")


def main():
    for draw in (quality, speed):
        figure = Figure(figsize=(10, 3.8), layout="constrained")
        draw(*figure.subplots(1, 2))
        figure.savefig(DOCS / f"{draw.__name__}.png", dpi=90)


if __name__ == "__main__":
    main()
