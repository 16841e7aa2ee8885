"""Measures the rows that are named, and rewrites docs/performance.md from all rows on file."""

import argparse
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

from . import places, results, tables
from .rows import Programs, Row, every_row
from .runners import ROOT, BenchError
from .targets import SECTIONS

RESULTS = ROOT / "benches/results.jsonl"
PROGRAMS = {
    "binary": ("target/bench/spinlane", "the spinlane command"),
    "parts": ("target/bench/parts", "the Criterion benches"),
    "tests": ("target/bench/tests", "the library's tests"),
    "ucx": (".cache/bench/ucx/bin", "the folder of conda-forge's ucx_perftest"),
}


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(prog="python3 -m benches.compare", description=__doc__)
    made.add_argument("rows", nargs="*", help="host, guest, gpu, or rows such as 'tcp-*'")
    made.add_argument("--pairs", type=int, default=5, help="turns each; noisy rows take 3 times")
    made.add_argument("--results", type=Path, default=RESULTS, help="another file writes no page")
    made.add_argument("--merge", type=Path, help="takes in the results of another machine")
    for name, (path, what) in PROGRAMS.items():
        made.add_argument(f"--{name}", type=Path, default=ROOT / path, help=what)
    made.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    return made


def run(rows: list[Row], pairs: int, into: Path) -> bool:
    """A row that fails keeps its old figures, and does not stop the others."""
    places.raise_loopback()
    is_good = True
    for row in rows:
        start = time.monotonic()
        try:
            result = places.measure(row, pairs)
        except BenchError as error:
            print(f"{row.name} failed: {error}", file=sys.stderr, flush=True)
            is_good = False
            continue
        results.update(into, {row.name: result})
        print(f"{row.name}, {time.monotonic() - start:.0f} s", flush=True)
        for target in (one for all in SECTIONS.values() for one in all if one.row == row.name):
            print("  " + " | ".join(tables.verdict(target, result)).replace("*", ""), flush=True)
    return is_good


def main() -> bool:
    command_line = parser()
    options = command_line.parse_args()
    paths = {name: getattr(options, name).resolve() for name in PROGRAMS}
    known, into = every_row(Programs(**paths)), options.results.resolve()
    rows: dict[str, Row] = {}
    for word in options.rows:
        named = {row.name: row for row in known if word == row.place or fnmatch(row.name, word)}
        if not named:
            command_line.error(f"no row is {word}; there are {', '.join(r.name for r in known)}")
        rows |= named
    if options.pairs < 1:
        command_line.error("--pairs must be at least 1")
    if options.merge and not options.merge.is_file():
        command_line.error(f"there is no file {options.merge} to merge")
    if options.inside:
        return run(list(rows.values()), options.pairs, into)

    is_good = True
    shared = [f"--pairs={options.pairs}", *(f"--{name}={path}" for name, path in paths.items())]
    for place in dict.fromkeys(row.place for row in rows.values()):
        names = [name for name, row in rows.items() if row.place == place]
        is_good &= places.enter(place, names + shared, into)
    if options.merge:
        results.update(into, results.load(options.merge))
    if into == RESULTS:
        from . import plots  # Only a machine that writes the page needs Matplotlib.

        on_file = results.load(into)
        ordered = {row.name: on_file[row.name] for row in known if row.name in on_file}
        tables.write(ROOT / "docs/performance.md", ordered)
        plots.write(ROOT / "docs", ordered)
    return is_good


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
