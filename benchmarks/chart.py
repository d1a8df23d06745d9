"""Draws the README's chart from a run's results."""

from .fastest import ROWS, STAGES
from .kernels import PASSES

COLOURS = dict(zip(STAGES, ("#2a7d2e", "#9cc79e"), strict=True))


def draw(results, path):
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        return print("no chart was drawn, since matplotlib is not installed")
    rows = [row for name, row in results["rows"].items() if name in ROWS]
    stages = [stage for stage in STAGES if stage in rows[0]]
    height = 0.8 / len(stages)
    figure = Figure(figsize=(10, 1.6 + 0.26 * len(rows)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, sharex=True)
    for axes, direction in zip(panels, PASSES, strict=True):
        for slot, stage in enumerate(stages):
            speeds = [row[stage]["speed"].get(direction, 0) for row in rows]
            places = [i + height * (slot + 0.5) - 0.4 for i in range(len(rows))]
            axes.barh(places, speeds, height, color=COLOURS[stage], label=stage)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(direction)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [row["title"] for row in rows])
    panels[0].set_ylim(len(rows) - 0.4, -0.6)
    if len(stages) > 1:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    setting = f"bf16, {results['gpu']}, cuDNN {results['cudnn']}"
    figure.suptitle(f"Speed over the fastest FlashAttention, higher is faster ({setting})")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
