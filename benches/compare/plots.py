"""The plots of docs/performance.md. Each point is a median over a row's pairs."""

from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .results import Results
from .rows import PAGES, UCX_NAMES
from .runners import QUANTILES
from .tables import number
from .targets import size

OURS, PEER, OTHER_PEER, OURS_TOO, FLOOR = "#0b62c4", "#d1620a", "#8a4fb0", "#16a085", "#777777"


def draw(axes: Axes, label: str, colour: str, values: list[float | None]) -> None:
    points = [(place, value) for place, value in enumerate(values) if value is not None]
    if points:
        style = "--" if colour == FLOOR else "o-"
        axes.plot(*zip(*points, strict=True), style, label=label, color=colour, markersize=4)


def point(results: Results, row: str, runner: str, key: str) -> float | None:
    return median(results[row].figures[runner][key]) if row in results else None


def panels(titles: list[str], ticks: list[str], unit: str) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    every = [figure.add_subplot(1, len(titles), 1 + place) for place in range(len(titles))]
    for axes, title in zip(every, titles, strict=True):
        axes.set(title=title, yscale="log", xlim=(-0.2, len(ticks) - 0.8))
        axes.set_xticks(range(len(ticks)), ticks)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(axis="y", color="#e4e4e4")
        axes.spines[["top", "right"]].set_visible(False)
    every[0].set_ylabel(unit)
    return figure, every


def save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        if axes.lines:
            low, high = axes.get_ylim()
            axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
            axes.legend(frameon=False, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.1))
        else:
            axes.set_yticks([])
            axes.minorticks_off()
            axes.text(0.5, 0.5, "not measured", ha="center", color=FLOOR, transform=axes.transAxes)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def latency(results: Results) -> Figure:
    titles = ["Shared memory", "TCP loopback", "Soft-RoCE, emulated guest"]
    figure, every = panels(titles, ["p50", "p99", "p99.9"], "8 bytes one way, µs (lower is better)")
    for axes, row in zip(every, ("latency-shm", "latency-tcp", "verbs-latency"), strict=True):
        if result := results.get(row):
            versions = [one for one in result.versions if one.startswith("UCX")]
            labels = dict(zip(UCX_NAMES, versions, strict=False))
            for runner, colour in zip(result.figures, (OURS, PEER, OTHER_PEER), strict=False):
                values = [point(results, row, runner, key) for key in QUANTILES]
                draw(axes, labels.get(runner, runner), colour, values)
    return figure


def throughput(results: Results) -> Figure:
    titles = ["Host, shared memory", "Host, TCP loopback", "Same GPU, two processes, 4 KiB"]
    figure, (shm, tcp, gpu) = panels(titles, [size(page) for page in PAGES], "KV write, GB/s")
    lines = [
        (shm, "spinlane", OURS, "caller-write", "spinlane", "gb_per_s"),
        (shm, "in engine memory", OURS_TOO, "engine", "spinlane", "gb_per_s"),
        (shm, "NIXL", PEER, "caller-write", "NIXL", "gb_per_s"),
        (shm, "memcpy a page", FLOOR, "engine", "spinlane", "floor_gb_per_s"),
        (tcp, "spinlane", OURS, "tcp", "spinlane", "gb_per_s"),
        (tcp, "NIXL", PEER, "tcp", "NIXL", "gb_per_s"),
        (tcp, "Mooncake", OTHER_PEER, "tcp", "Mooncake", "gb_per_s"),
        (tcp, "raw socket", FLOOR, "tcp", "spinlane", "floor_gb_per_s"),
    ]
    for axes, label, colour, rows, runner, key in lines:
        draw(axes, label, colour, [point(results, f"{rows}-{page}", runner, key) for page in PAGES])
    gpu.set_xticks(range(3), ["160 tensors", "expandable", "pool memory"])

    def layers(name: str) -> float | None:
        return point(results, "gpu-layers", "spinlane", f"{name}_gb_per_s")

    draw(gpu, "spinlane", OURS, [layers(name) for name in ("write", "expandable", "pool")])
    draw(gpu, "PyTorch's IPC", OTHER_PEER, [layers("torch")])
    draw(gpu, "NIXL", PEER, [point(results, "gpu-layers", "NIXL", "gb_per_s")])
    draw(gpu, "contiguous copy", FLOOR, [layers("copy")] * 3)
    return figure


def write(folder: Path, results: Results) -> None:
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": "spinlane", "font.size": 9}
    ):
        save(latency(results), folder / "latency.svg")
        save(throughput(results), folder / "throughput.svg")
