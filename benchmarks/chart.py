"""Draws the README's chart from a run's results."""

from .kernels import PASSES
from .peers import OURS
from .rows import KERNEL_ROWS

COLOURS = {
    OURS: "#2a7d2e",
    "FlashAttention-3": "#e08a1e",
    "FlashAttention-4": "#b5482f",
    "SDPA cuDNN": "#8fbf8f",
    "SDPA flash (FA2)": "#8a8f98",
    "FlexAttention": "#4a78b5",
}


def draw(results, path):
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        return print("no chart was drawn, since matplotlib is not installed")
    rows = [row for name, row in results["rows"].items() if name in KERNEL_ROWS]
    figure = Figure(figsize=(10, 6), layout="constrained")
    width = 0.84 / len(COLOURS)
    panels = figure.subplots(2, sharex=True)
    for axes, direction in zip(panels, PASSES, strict=True):
        for slot, (name, colour) in enumerate(COLOURS.items()):
            timed = [(i, row[direction]) for i, row in enumerate(rows) if name in row[direction]]
            if timed:
                places = [i + (slot - 2.5) * width for i, _ in timed]
                speeds = [times[OURS] / times[name] for _, times in timed]
                axes.bar(places, speeds, width, color=colour, label=name)
        axes.axhline(1, color="black", linewidth=0.5)
        axes.set_ylabel(f"{direction} speed")
        axes.spines[["top", "right"]].set_visible(False)
    panels[1].set_xticks(range(len(rows)), [row["title"].replace(", ", "\n") for row in rows])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    setting = f"causal bf16, {results['gpu']}, cuDNN {results['cudnn']}"
    figure.suptitle(f"Speed relative to cudnn_attn, higher is faster ({setting})")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
