"""Clocks that the speed benchmarks share."""

import os
import statistics
import subprocess
import sys
import time


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(*works, repeats=7, warm=True):
    """The median wall-clock seconds of each. They take turns, so that a busy moment slows all alike."""
    for work in works if warm else ():
        work()
    rounds = [[seconds(work) for work in works] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def process(*arguments):
    """Seconds and peak megabytes of a fresh Python process."""
    # A child's peak starts at its parent's size, so a small process stands between.
    relay = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-S", "-c", relay, sys.executable, *map(str, arguments)])
    return time.perf_counter() - start, int(peak) / (1024**2 if os.uname().sysname == "Darwin" else 1024)


def duration(value):
    return f"{value:.1f} s" if value >= 1 else f"{1000 * value:.3g} ms"


def table_row(cells):
    return f"| {' | '.join(map(str, cells))} |"


def table(header, rows):
    return "\n".join(map(table_row, [header, ["---"] * len(header), *rows]))
