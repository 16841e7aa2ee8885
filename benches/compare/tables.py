"""The parts of docs/performance.md that lie between `<!-- NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from .results import Result, Results
from .rows import PACKED_PAGES
from .targets import SECTIONS, Target, size

# By the end of a key: its unit, and how many of the figure's make one.
UNITS = {
    "_us": ("µs", 1.0),
    "_ns": ("ns", 1.0),
    "gb_per_s": ("GB/s", 1.0),
    "msgs_per_s": ("M/s", 1e6),
    "products_per_s": ("a second", 1.0),
    "instructions": ("instructions", 1.0),
    "core_percent": ("% of a core", 1.0),
    "": ("%", 0.01),
}


def number(value: float) -> str:
    """Three significant digits, and no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:f}".rstrip("0").rstrip(".")


def figure(key: str, values: list[float]) -> str:
    unit, scale = next(found for end, found in UNITS.items() if key.endswith(end))
    return f"{number(median(values) / scale)} {unit}".replace(" %", "%")


def spread(ratios: list[float]) -> str:
    ends = f" ({number(min(ratios))} to {number(max(ratios))})" if len(ratios) > 1 else ""
    return f"**{number(median(ratios))}**{ends}"


def table(head: list[str], lines: Iterable[list[str]]) -> str:
    if not (body := list(lines)):
        return "Not measured.\n"
    return "".join(f"| {' | '.join(line)} |\n" for line in [head, ["---"] * len(head), *body])


def verdict(target: Target, result: Result | None) -> list[str]:
    bound = f"{'≤' if target.is_ceiling else '≥'} {number(target.bound)}"
    if result is None:
        return [target.work, "", target.against, "", bound, "not measured"]
    return [
        target.work,
        figure(target.key, result.figures["spinlane"][target.key]),
        f"{target.against}: {figure(target.key, target.yardstick(result))}",
        spread(target.ratios(result)),
        bound,
        "met" if target.is_met(result) else "**missed**",
    ]


def verdicts(targets: list[Target], results: Results) -> str:
    head = ["Work", "spinlane", "Against", "Ratio", "Target", ""]
    return table(head, (verdict(target, results.get(target.row)) for target in targets))


def packing(results: Results) -> str:
    lines = []
    for page in PACKED_PAGES:
        if result := results.get(f"pack-{page}"):
            packed, posted = (result.figures[name]["gb_per_s"] for name in ("packed", "posted"))
            ratios = [one / other for one, other in zip(packed, posted, strict=True)]
            speeds = [figure("gb_per_s", one) for one in (packed, posted)]
            lines.append([size(page), *speeds, spread(ratios)])
    return table(["Page", "Packed", "A work request each", "Ratio"], lines)


def parts(results: Results) -> str:
    """A bench whose name ends in `, N things` is also shown for one of them."""
    lines = []
    times = results["parts"].figures["spinlane"] if "parts" in results else {}
    for name, (time_ns,) in times.items():
        each = ""
        if count := re.search(r"(\d+) (page|range|byte)s$", name):
            rate = int(count[1]) / time_ns
            is_bytes = count[2] == "byte"
            each = f"{number(rate)} GB/s" if is_bytes else f"{number(1 / rate)} ns a {count[2]}"
        time = f"{number(time_ns)} ns" if time_ns < 1e4 else f"{number(time_ns / 1e3)} µs"
        lines.append([f"`{name}`", time, each])
    return table(["Bench", "Time", "That is"], lines)


def machines(results: Results) -> str:
    versions: dict[str, set[str]] = {}
    for result in results.values():
        versions.setdefault(result.machine, set()).update(result.versions)
    lines = ([machine, ", ".join(sorted(all, key=str.lower))] for machine, all in versions.items())
    return table(["Machine", "Programs"], sorted(lines))


def commands(results: Results) -> str:
    def line(result: Result) -> list[str]:
        pairs = min(len(values) for one in result.figures.values() for values in one.values())
        shown = "<br>".join(f"`{command}`" for command in dict.fromkeys(result.commands))
        return [f"`{result.row}`", str(pairs), shown]

    return table(["Row", "Turns", "Commands"], map(line, results.values()))


def write(page: Path, results: Results) -> None:
    blocks = {name: verdicts(targets, results) for name, targets in SECTIONS.items()}
    blocks |= {make.__name__: make(results) for make in (packing, parts, machines, commands)}
    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    text = marked.sub(lambda m: f"<!-- {m[1]} -->\n{blocks[m[1]]}<!-- end -->", page.read_text())
    page.write_text(text)
