"""Builds the C extensions with AddressSanitizer in a copy of the package, and runs the tests that exercise them."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = [
    "tests/guards",
    "tests/frames/test_hook.py",
    "tests/compiler/runtime",
    "tests/compiler/cpu/test_engine.py",
    "tests/test_api.py",
    "tests/test_robustness.py",
    "tests/aten/test_random_fills.py",
]
COMPILER = os.environ.get("CC", "gcc")


def build(package: Path) -> None:
    flags = [
        "-O1",
        "-g",
        "-fsanitize=address",
        "-shared",
        "-fPIC",
        f"-I{sysconfig.get_path('include')}",
        f"-I{package}",
    ]
    for source in package.rglob("_*.c"):
        library = source.with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))
        subprocess.run([COMPILER, *flags, source, "-o", library], check=True)


def runtime(name: str) -> str:
    return subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", default=TESTS, help="the test files or folders to run")
    tests = parser.parse_args().tests
    environment = os.environ | {
        # The sanitizer wraps C++'s throw, so it must find libstdc++ when it starts.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        # CPython and torch keep much until the process ends, and some tests ask for more memory than there is.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "PYTHONMALLOC": "malloc",
    }
    with tempfile.TemporaryDirectory() as folder:
        for name in ("framejit", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        build(Path(folder, "framejit"))
        command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *tests]
        return subprocess.run(command, cwd=folder, env=environment | {"PYTHONPATH": folder}).returncode


if __name__ == "__main__":
    sys.exit(main())
