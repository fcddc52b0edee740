"""The chart in the README."""

from __future__ import annotations

from pathlib import Path

import matplotlib.pyplot as plt

PANELS = {
    "Between two sidecars, over loopback TCP": {
        "kvferry tcp": "#0b5cad",
        "kvferry nixl": "#5aa2e6",
        "plain socket": "#4d4d4d",
        "NIXL writing": "#7a9a7e",
        "tuned NIXL": "#808080",
        "Mooncake": "#b08968",
        "embedded NIXL": "#bfbfbf",
    },
    "On one host": {"kvferry local": "#0b5cad", "memcpy": "#4d4d4d", "NIXL on one host": "#bfbfbf"},
}


def draw(path: Path, page_kib: list[int], medians: dict[str, list[float]], load_mib: int) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvferry", "font.size": 9})
    figure, panels = plt.subplots(
        1, 2, figsize=(10, 3.8), width_ratios=(5, 3), layout="constrained"
    )
    for axes, (title, colours) in zip(panels, PANELS.items(), strict=True):
        names = [name for name in colours if name in medians]
        width = 0.86 / max(1, len(names))
        for n, name in enumerate(names):
            at = [x + (n - (len(names) - 1) / 2) * width for x in range(len(page_kib))]
            bars = axes.bar(at, medians[name], width * 0.92, color=colours[name], label=name)
            axes.bar_label(bars, fmt="%.1f", fontsize=8)
        axes.set_xticks(range(len(page_kib)), [f"{size} KiB pages" for size in page_kib])
        axes.set(title=title, ylabel="GB/s")
        axes.margins(y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, ncols=4, loc="upper center", bbox_to_anchor=(0.5, -0.09))
    figure.suptitle(f"{load_mib} MiB of scattered host pages, median of interleaved rounds")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
