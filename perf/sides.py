"""The programs that are timed, each on the same backlog."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backlog import Backlog
from cluster import Cluster


@dataclass
class Bench:
    walpump: Path
    cluster: Cluster
    backlog: Backlog
    work: Path


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    report: dict[str, Any] = field(default_factory=dict)


def timed(command: Sequence[str | Path]) -> Run:
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        assert child.stderr
        said = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{command[0]} failed:\n{said.decode()}")
    return Run(
        time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    )


def walpump(bench: Bench, *args: str | Path) -> Run:
    report = bench.work / "report.json"
    run = timed([bench.walpump, *args, "--report", report])
    run.report = json.loads(report.read_text())
    return run


def waldump(bench: Bench) -> Run:
    span = ["-s", bench.backlog.start, "-e", bench.backlog.end]
    return timed([bench.cluster.bin / "pg_waldump", "--stats", "-p", bench.work / "wal", *span])


SIDES: dict[str, Callable[[Bench], Run]] = {
    "pg_waldump": waldump,
    "header-only": lambda bench: walpump(bench, "drain", bench.work / "wal"),
    "full-path": lambda bench: walpump(bench, "drain", bench.work / "wal", "--skip-attribution"),
}
