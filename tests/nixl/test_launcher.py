"""How the NIXL back end gets into a program, and where it refuses to."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from side import PACKAGE

import spinlane.nixl

LAUNCHER = ["-m", "spinlane.nixl"]
AGENT = f"""
from {PACKAGE}._api import nixl_agent, nixl_agent_config
def agent(*backends):
    return nixl_agent("name", nixl_agent_config(backends=list(backends)))
"""


def with_path(folder):
    folders = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}


def python(*arguments, under=(), status=0, **options):
    command = [*under, sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def failure(program, **options):
    done = python(*LAUNCHER, "-c", AGENT + program, status=1, **options)
    return next(line for line in done.stderr.splitlines() if "ConfigError: " in line)


def test_a_child_process_has_it_beside_nixls_own_plugins():
    isolated = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode != 0:
        pytest.skip("UCX listens on every interface, and no network namespace can be made")
    # With or without us, UCX can crash as its agent is freed.
    child = AGENT + "import os; a = agent('UCX', 'SPINLANE', 'POSIX'); print(list(a.backends))"
    child += "; import atexit, sys; atexit._run_exitfuncs(); sys.stdout.flush(); os._exit(0)"
    parent = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    )
    up = ["sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    done = python(*LAUNCHER, "-c", parent, under=[*isolated, *up])
    assert "['UCX', 'SPINLANE', 'POSIX']" in done.stdout
    assert "INFO: NIXL agent name listens at 127.0.0.1:" in done.stderr


def test_a_forked_child_has_it_and_logs_its_failures():
    program = """
import os
if os.fork() == 0:
    agent().create_backend("SPINLANE", {"transprot": "tcp"})
os.wait()
"""
    assert "the nearest is `transport`" in python(*LAUNCHER, "-c", AGENT + program).stderr


def test_the_programs_own_sitecustomize_runs_and_nothing_else_is_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 7")
    program = "import sys, sitecustomize as s; print(s.mark, 'spinlane' in sys.modules)"
    done = python(*LAUNCHER, *LAUNCHER, "-c", program, env=with_path(tmp_path))
    assert done.stdout == "7 False\n"


def test_no_module_imports_another_program_or_libstdcxx():
    program = """
import sys, spinlane, spinlane.mooncake, spinlane.nixl, spinlane.sglang, spinlane.vllm
loaded = {name.partition(".")[0] for name in sys.modules}
print({"mooncake", "nixl", "nixl_cu12", "numpy", "sglang", "torch", "vllm"} & loaded)
"""
    assert python("-c", program).stdout == "set()\n"
    assert b"libstdc++" not in Path(spinlane._native.__file__).read_bytes()


@pytest.mark.parametrize("version", ["1.6.0", None])
def test_an_untested_release_is_refused(tmp_path, version):
    wheel = metadata.distribution(PACKAGE)
    site = Path(wheel.locate_file(""))
    shutil.copytree(site / PACKAGE, tmp_path / PACKAGE)
    libraries = f".{PACKAGE}.mesonpy.libs"
    shutil.copytree(site / libraries, tmp_path / libraries)
    (tmp_path / f"{PACKAGE}.libs").symlink_to(site / f"{PACKAGE}.libs")
    if version:
        (record := tmp_path / f"{PACKAGE}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {wheel.name}\nVersion: {version}\n")
    named = f"=={version}" if version else f"{libraries}/libnixl.so"
    program = "assert 'SPINLANE' not in agent('POSIX').get_plugin_list(); agent('SPINLANE')"
    error = failure(program, env=with_path(tmp_path))
    assert f"{named} on x86_64, and NIXL's binary interface is not stable" in error
    assert spinlane.nixl.TESTED_RELEASES[-1] in error


def test_sglangs_nixl_mode_is_refused():
    program = """
__name__ = "sglang.srt.disaggregation.nixl.transport"
agent().create_backend("SPINLANE", {})
"""
    assert "Use --disaggregation-transfer-backend spinlane" in failure(program)
    env = os.environ | {"SGLANG_DISAGGREGATION_NIXL_BACKEND": "SPINLANE"}
    done = python("-c", "import spinlane.sglang; spinlane.sglang.load()", status=1, env=env)
    assert "refuses to start SGLang: SGLang's NIXL mode" in done.stderr
