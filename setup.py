"""Builds the C extensions: each `_name.c` in the package is the module `_name` beside it."""

import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

if sys.implementation.name != "cpython" or not (3, 11) <= sys.version_info[:2] <= (3, 15):
    sys.exit(f"framejit needs CPython 3.11 to 3.15, whose bytecode it interprets; this is {sys.version.split()[0]}.")
if sysconfig.get_config_var("Py_GIL_DISABLED") and sys.version_info[:2] < (3, 14):
    sys.exit("framejit needs 3.14 or later of free-threaded CPython.")

PACKAGE = Path("framejit")

setup(
    ext_modules=[
        Extension(
            ".".join(source.with_suffix("").parts),
            sources=[str(source)],
            depends=[str(header) for header in sorted(PACKAGE.rglob("*.h"))],
            include_dirs=[str(PACKAGE)],
            extra_compile_args=["-O2", "-Wall"],
        )
        for source in sorted(PACKAGE.rglob("_*.c"))
    ]
)
