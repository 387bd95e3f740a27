"""The command line: `framejit explain script.py [args]` and `framejit cache info|clear`."""

from __future__ import annotations

import argparse
import atexit
import json
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import framejit

if TYPE_CHECKING:
    from framejit.sessions import Session


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("framejit", description="A JIT compiler for PyTorch.")
    parser.add_argument("--version", action="version", version=f"framejit {framejit.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    explain = commands.add_parser("explain", help="run a script, then report on each jitted callable that it called")
    explain.add_argument("--json", type=Path, metavar="FILE", help="also write the reports as JSON")
    explain.add_argument("--html", type=Path, metavar="FILE", help="also write the reports as one HTML page")
    explain.add_argument("script", type=Path, help="everything after it is passed to it")
    explain.add_argument("args", nargs=argparse.REMAINDER)
    cache = commands.add_parser("cache", help="show or empty the disk cache")
    cache.add_argument("action", choices=["info", "clear"])
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    options = parser.parse_args(arguments)
    if options.command == "cache":
        try:
            print(_cache(options.action))
        except (OSError, ValueError) as error:
            sys.exit(f"framejit: {error}")
        return
    if not options.script.is_file():
        parser.error(f"there is no script {options.script}")
    # Checked and made absolute now: the script may run for hours, and may change the working folder.
    outputs = [path and path.absolute() for path in (options.json, options.html)]
    for path in filter(None, outputs):
        if not path.parent.is_dir() or path.is_dir() or path.resolve() == options.script.resolve():
            parser.error(f"cannot write a report to {path}")
    count = len(options.args)
    count += arguments[-count - 1] == "--"  # which argparse drops
    _explain(options.script, arguments[len(arguments) - count :], *outputs)


def _cache(action: str) -> str:
    from framejit.support import cache

    if action == "clear":
        return f"Removed {cache.clear()} entries from {cache.folder()}"
    info = cache.info()
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(info.entries.items())) or "none"
    warning = "" if info.trusted else "\nIt is not in use, because other users can write to it."
    size = f"{info.size / 2**20:.1f} of {info.limit >> 20} MB"
    return f"folder   {info.folder}\nentries  {kinds}\nsize     {size}{warning}"


def _explain(script: Path, arguments: list[str], json_path: Path | None, html_path: Path | None) -> None:
    """The script's exit status, or its exception, is the command's."""
    from framejit import sessions

    sys.argv = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    # Its threads and exit handlers may run on, so its module stays, and the report comes last of all.
    atexit.register(_report, sessions.collect(), json_path, html_path)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(script.absolute())
    exec(compile(script.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))


def _report(started: list[Session], json_path: Path | None, html_path: Path | None) -> None:
    from rich.console import Console

    from framejit.diagnostics.page import page
    from framejit.diagnostics.report import Report, write

    reports = [Report.of(session.record, session.counters()) for session in started if session.record.seconds_by_phase]
    if json_path:
        write(json.dumps([report.to_dict() for report in reports], indent=2), json_path)
    if html_path:
        write(page(reports), html_path)
    # The script may have closed or replaced `sys.stdout`, and the terminal may lack a character of its source.
    if not sys.stdout.closed:
        sys.stdout.flush()
    encoding = getattr(sys.__stdout__, "encoding", None)
    with open(1, "w", encoding=encoding, errors="backslashreplace", closefd=False) as output:
        console = Console(file=output, soft_wrap=True)
        if not reports:
            console.print("framejit: no jitted callable was called.")
        for report in reports:
            console.rule()
            console.print(report)


if __name__ == "__main__":
    main()
