"""Times framejit beside eager and its rivals. docs/benchmarks.md gives the method."""

from __future__ import annotations

import argparse
import os
import sys
import time
from pathlib import Path

from rich.console import Console

from benchmarks import catalog, report
from benchmarks.jobs import RESULTS, Job, JobFailed, Row, compile_bytecode, measure_startup, measure_workload


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {group}: {' '.join(names)}" for group, names in catalog.GROUPS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"groups and their workloads:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    contenders = list(dict.fromkeys(name for names in catalog.CONTENDERS.values() for name in names))
    parser.add_argument("names", nargs="*", metavar="NAME", help="groups or workloads (default: all)")
    parser.add_argument("--contenders", nargs="+", choices=contenders, help="eager always runs (default: all)")
    parser.add_argument("--device", choices=list(catalog.CONTENDERS), default="cpu")
    parser.add_argument("--from-configs", action="store_true", help="random weights, no download; implied by cuda")
    parser.add_argument("--no-cold", action="store_true", help="skip the compile times, and keep the compilers' caches")
    parser.add_argument("--llama-bench", type=os.path.abspath, help="the path of llama.cpp's program, to time it too")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--csv", type=Path, default=RESULTS / "latest.csv", help="default: %(default)s")
    parser.add_argument("--min-speedup", type=float, help="fail if framejit is below this in any group")
    parser.add_argument("--against", choices=contenders, default=catalog.EAGER, help="the rival for --min-speedup")
    options = parser.parse_args()
    known = {name for group, names in catalog.GROUPS.items() for name in (group, *names)}
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no group or workload is named {', '.join(unknown)}; there are\n{listing}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    available = catalog.CONTENDERS[options.device]
    if elsewhere := set(options.contenders or ()).difference(available):
        parser.error(f"{', '.join(sorted(elsewhere))} does not run on {options.device}")
    options.contenders = [name for name in available if name in (catalog.EAGER, *(options.contenders or available))]
    if options.min_speedup is not None and not {catalog.FRAMEJIT, options.against} <= set(options.contenders):
        parser.error(f"--min-speedup needs the contenders {catalog.FRAMEJIT} and {options.against}")
    return options


def measure(group: str, workload: str, options: argparse.Namespace) -> list[Row]:
    if group == "startup":
        return list(measure_startup(workload))
    from_configs = options.from_configs or options.device == "cuda"
    contenders = [name for name in options.contenders if catalog.takes_part(name, group, workload)]
    llama_bench = options.llama_bench if catalog.takes_part(catalog.LLAMA, group, workload) else None
    job = Job(group, workload, contenders, options.rounds, options.device, from_configs, llama_bench)
    return measure_workload(job, with_cold_runs=not options.no_cold)


def main() -> int:
    options = parse_arguments()
    chosen = [
        (group, workload)
        for group, workloads in catalog.GROUPS.items()
        for workload in workloads
        if not options.names or {group, workload}.intersection(options.names)
    ]
    compile_bytecode()
    rows: list[Row] = []
    failures = []
    for position, (group, workload) in enumerate(chosen, 1):
        print(f"[{position}/{len(chosen)}] {workload}", end=" ", file=sys.stderr, flush=True)
        start = time.perf_counter()
        try:
            rows += measure(group, workload, options)
        except JobFailed as failure:
            print(f"failed with {failure}", file=sys.stderr)
            failures.append(f"{workload} failed")
        else:
            print(f"took {time.perf_counter() - start:.0f} s", file=sys.stderr)
            report.write_csv(rows, options.csv)
    console = Console(width=None if sys.stdout.isatty() else 160)
    for table in report.tables(rows):
        console.print(table)
    if options.min_speedup is not None:
        for group in catalog.GROUPS:
            speedup = report.advantage(rows, group, options.against)
            if speedup is not None and speedup < options.min_speedup:
                failures.append(f"{group} is {speedup:.2f} times {options.against}, below {options.min_speedup}")
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
