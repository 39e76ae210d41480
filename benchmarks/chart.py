"""Draws the first table of docs/performance.md as docs/performance.png."""

import re
from pathlib import Path

from matplotlib import pyplot

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
rows = re.findall(r"^\| (.+?) \| (.+?) \| \*\*([\d.]+)×\*\* \| ([\d.]+)× \|", PAGE.read_text(), re.MULTILINE)
labels = [f"{work}\nagainst {peer}".replace("`", "") for work, peer, _, _ in rows]
ratios = [float(ratio) for _, _, ratio, _ in rows]
targets = [float(target) for _, _, _, target in rows]

figure, ax = pyplot.subplots(figsize=(8, 0.42 * len(rows) + 1), layout="constrained")
colours = ["#2a7ab0" if ratio >= target else "#d98e32" for ratio, target in zip(ratios, targets, strict=True)]
ax.barh(labels, ratios, color=colours, height=0.6)
for row, ratio in enumerate(ratios):
    ax.text(0.04, row, f"{ratio:.2f}×", color="white", va="center")
ax.scatter(targets, labels, marker="|", s=330, color="black", label="target", zorder=3)
ax.set(xlabel="moemesh's speed ÷ the other's", ylim=(len(rows) - 0.4, -0.6))
ax.tick_params(axis="y", labelsize=8, length=0)
ax.spines[["top", "right", "left"]].set_visible(False)
ax.legend(frameon=False, loc="lower right")
figure.savefig(PAGE.with_suffix(".png"), dpi=100)
