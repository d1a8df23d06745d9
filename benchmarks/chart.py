"""Draws the README's charts from a run's results."""

import importlib.util

from . import serving
from .fastest import ROWS, STAGES
from .kernels import PASSES
from .peers import OURS

COLOURS = dict(zip(STAGES, ("#2a7d2e", "#9cc79e"), strict=True))


def draw(results, path):
    """That of training goes to `path`, and that of serving beside it, if the run has their rows."""
    if not importlib.util.find_spec("matplotlib"):
        return print("no chart was drawn, since matplotlib is not installed")
    import matplotlib

    beside = path.with_stem(f"{path.stem}-serving")
    for names, fill, to in (ROWS, of_training, path), (serving.STEPS, of_serving, beside):
        if rows := [row for name, row in results["rows"].items() if name in names]:
            size = 10, 1.6 + 0.26 * len(rows)
            figure = importlib.import_module("matplotlib.figure").Figure(size, layout="constrained")
            peer = fill(figure, rows)
            for axes in figure.axes:
                axes.axvline(1, color="black", linewidth=0.8)
                axes.spines[["top", "right"]].set_visible(False)
            figure.axes[0].set_yticks(range(len(rows)), [row["title"] for row in rows])
            figure.axes[0].set_ylim(len(rows) - 0.4, -0.6)
            setting = f"{results['gpu']}, cuDNN {results['cudnn']}"
            figure.suptitle(f"Speed over {peer}, higher is faster ({setting})")
            with matplotlib.rc_context({"svg.fonttype": "none"}):
                figure.savefig(to)


def of_serving(figure, rows):
    times = [row["microseconds"] for row in rows]
    speeds = [each.get(serving.FA3, 0) / each[OURS] for each in times]
    figure.subplots().barh(range(len(rows)), speeds, color=COLOURS["default"])
    return "unpaged FlashAttention-3"


def of_training(figure, rows):
    stages = [stage for stage in STAGES if stage in rows[0]]
    height = 0.8 / len(stages)
    panels = figure.subplots(1, 2, sharey=True, sharex=True)
    for axes, direction in zip(panels, PASSES, strict=True):
        for slot, stage in enumerate(stages):
            speeds = [row[stage]["speed"].get(direction, 0) for row in rows]
            places = [i + height * (slot + 0.5) - 0.4 for i in range(len(rows))]
            axes.barh(places, speeds, height, color=COLOURS[stage], label=stage)
        axes.set_title(direction)
    if len(stages) > 1:
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return "the fastest FlashAttention, in bf16"
