"""How each program is started, and how its figures are read."""

import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

Figures = dict[str, float]

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_S = 300
UCX_PORT, PERFTEST_PORT = 13337, 18515
QUANTILES = {"p50_us": "50", "p99_us": "99", "p999_us": "99.9"}


class BenchError(Exception):
    """A program is missing, failed, or moved a wrong byte."""


@dataclass(frozen=True)
class Runner:
    """One contestant of a row."""

    name: str
    command: str
    run: Callable[[], Figures]
    version: Callable[[], str]


@dataclass(frozen=True)
class Command:
    program: Path | str
    arguments: str
    environment: str = ""

    def __str__(self) -> str:
        return f"{self.environment} {Path(self.program).name} {self.arguments}".strip()

    def plus(self, arguments: str) -> "Command":
        return Command(self.program, f"{self.arguments} {arguments}", self.environment)

    def start(self) -> subprocess.Popen[str]:
        settings = dict(word.split("=", 1) for word in self.environment.split())
        try:
            return subprocess.Popen(
                [self.program, *shlex.split(self.arguments)],
                cwd=ROOT,
                env=os.environ | settings,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        except OSError as error:
            raise BenchError(f"cannot start `{self}`: {error}; run benches/install") from error

    def finish(self, process: subprocess.Popen[str]) -> str:
        try:
            output = process.communicate(timeout=PATIENCE_S)[0]
        except subprocess.TimeoutExpired as error:
            raise BenchError(f"`{self}` did not end within {PATIENCE_S} s") from error
        finally:
            process.kill()
        if process.returncode:
            raise BenchError(f"`{self}` ended with {process.returncode}:\n{output[-2000:]}")
        return output

    def output(self) -> str:
        return self.finish(self.start())


def find(pattern: str, output: str) -> str:
    """The first group of the last match."""
    found: list[str] = re.findall(pattern, output, re.MULTILINE)
    if not found:
        raise BenchError(f"nothing matches {pattern!r} in:\n{output[-2000:]}")
    return found[-1]


def figures_of(command: Command, expected: Mapping[str, object]) -> Figures:
    """The numbers of a JSON report, which must say what is expected."""
    report = json.loads(find(r"^(\{.*\})$", command.output()))
    if any(report.get(key) != value for key, value in expected.items()):
        raise BenchError(f"`{command}` should report {expected}, and reports {report}")
    return {key: value for key, value in report.items() if type(value) in (int, float)}


def against_server(server: Command, client: Command, port: int) -> str:
    """The client's output. It starts once the server listens."""
    process = server.start()
    listening = re.compile(rf":{port:04X} 0+:0000 0A ")
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    try:
        while process.poll() is None and not any(listening.search(t.read_text()) for t in tables):
            time.sleep(0.02)
        if process.poll() is not None:
            raise BenchError(f"`{server}` did not listen:\n{server.finish(process)}")
        output = client.output()
        server.finish(process)
        return output
    finally:
        process.kill()


def spinlane(binary: Path, arguments: str, name: str = "spinlane", path: str = "") -> Runner:
    # NumPy asks for huge pages for the peers' caches. This does the same for the caller's memory.
    huge_pages = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1" if "--memory caller" in arguments else ""
    command = Command(binary, f"bench {arguments}", huge_pages)
    expected: dict[str, object] = {"verified": True, **({"path": path} if path else {})}
    return Runner(
        name,
        str(command),
        lambda: figures_of(command.plus("--json"), expected),
        lambda: Command(binary, "--version").output().strip(),
    )


def kv_peer(name: str, package: str, arguments: str, environment: str = "") -> Runner:
    command = Command(
        sys.executable, f"benches/kv_peers.py {name.lower()} {arguments}", environment
    )
    return Runner(
        name,
        str(command),
        lambda: figures_of(command, {"verified": True}),
        lambda: f"{name} {importlib.metadata.version(package)}",
    )


def gpu_serving(work: str) -> Runner:
    command = Command(sys.executable, f"benches/gpu_serving.py {work}")
    return Runner(
        "spinlane",
        str(command),
        lambda: figures_of(command, {"verified": True}),
        lambda: f"PyTorch {importlib.metadata.version('torch')}",
    )


def ucx(name: str, folder: Path, transport: str, test: str, cores: list[int]) -> Runner:
    settings = "UCX_TLS=sm" if transport == "shm" else "UCX_TLS=tcp UCX_NET_DEVICES=lo"
    server = Command(folder / "ucx_perftest", f"-c {cores[1]}", settings)
    client = Command(server.program, f"127.0.0.1 -c {cores[0]} -s 8 -f -v -t {test}", settings)

    def columns(percentile: str) -> list[float]:
        output = against_server(server, client.plus(f"-R {percentile}"), UCX_PORT)
        return [float(word) for word in find(r"^ *(\d[\d.,]+,[\d.]+)$", output).split(",")]

    def run() -> Figures:
        if test.startswith("ucp_am_bw"):
            return {"msgs_per_s": columns("50")[-1]}
        # It reports one percentile a run.
        return {key: columns(percentile)[1] for key, percentile in QUANTILES.items()}

    def version() -> str:
        return "UCX " + find(
            r"[Vv]ersion:? (\d[\d.]+)$", Command(folder / "ucx_info", "-v").output()
        )

    return Runner(name, str(client), run, version)


def perftest(program: str, arguments: str) -> Runner:
    server = Command(program, f"-x 1 -F {arguments} -d rxe1")
    client = Command(program, f"-x 1 -F {arguments} -d rxe0 127.0.0.1")

    def run() -> Figures:
        output = against_server(server, client, PERFTEST_PORT)
        columns = [float(word) for word in find(r"^ *(\d+\s+\d+\s[\d.\s]+?)\s*$", output).split()]
        if program.endswith("_lat"):
            return dict(zip(QUANTILES, (columns[4], columns[7], columns[8]), strict=True))
        return {"gb_per_s": columns[0] * columns[4] / 1e3}

    def version() -> str:
        # It ends with a status that is not 0.
        output = Command(program, "--version").start().communicate()[0]
        return "perftest " + find(r"Version: (\S+)", output)

    return Runner(program, str(client), run, version)


def idle(parts: Path) -> Runner:
    command = Command(parts, "idle")
    return Runner("spinlane", "parts idle", lambda: figures_of(command, {}), str)


def callgrind(parts: Path) -> Runner:
    """Counts inside `counted_writes`, and stops counting inside the fake NIC."""
    toggles = ("*counted_writes", "*FakeQueues*::post_*", "*FakeQueues*::poll")
    options = "--tool=callgrind " + " ".join(f"--toggle-collect='{one}'" for one in toggles)

    def run() -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            arguments = (
                f"{options} --callgrind-out-file={folder}/out {shlex.quote(str(parts))} pages"
            )
            output = Command("valgrind", arguments).output()
        count = int(find(r"Collected : (\d+)", output))
        return {"instructions": round(count / int(find(r'"pages":(\d+)', output)), 2)}

    def version() -> str:
        return Command("valgrind", "--version").output().strip().replace("-", " ")

    return Runner("spinlane", f"valgrind {options} parts pages", run, version)


def criterion(parts: Path) -> Runner:
    def run() -> Figures:
        output = Command(parts, "--bench --output-format bencher").output()
        lines = re.findall(r"^test (.+?) \.\.\. bench: +([\d,]+) ns", output, re.MULTILINE)
        return {name: float(time_ns.replace(",", "")) for name, time_ns in lines}

    return Runner("spinlane", "cargo bench --features testkit", run, str)


def kernel_speeds(tests: Path) -> Runner:
    """Each figure is a share of the driver's contiguous copy."""
    arguments = "kernel_speeds_on_gpu --ignored --nocapture"

    def run() -> Figures:
        output = Command(tests, arguments).output()
        copies = re.findall(r"^(\w[\w ]+, [\w ]+?) +\d+ us .* (\d+)%$", output, re.MULTILINE)
        figures = {name: int(share) / 100 for name, share in copies if "driver" not in name}
        reductions = re.findall(r"(?:sum|product|min|max) (\d+)%", output)
        return figures | {"slowest reduction": min(map(int, reductions)) / 100}

    return Runner("spinlane", f"cargo test --release --lib -- {arguments}", run, str)
