"""The programs that are timed, each on the same backlog."""

import json
import os
import shutil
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


def to_json(bench: Bench) -> Run:
    log = bench.work / "state/descriptors.log"
    return walpump(
        bench, "drain", bench.work / "wal", "--descriptors", log, "--sink", bench.work / "out.json"
    )


def live(bench: Bench) -> Run:
    state, out = bench.work / "live", bench.work / "out.json"
    shutil.rmtree(state, ignore_errors=True)
    out.unlink(missing_ok=True)
    subprocess.run(["cp", "-a", bench.work / "state", state], check=True)
    return walpump(
        bench, *bench.cluster.run_options(state), "--sink", out, "--until-lsn", bench.backlog.end
    )


def pgoutput(bench: Bench) -> Run:
    """The server's own CPU time comes from /proc, in clock ticks."""
    started = time.perf_counter()
    stat = (
        bench.cluster.sql(f"""
        SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
            'peer', '{bench.backlog.end}', NULL, 'proto_version', '1', 'publication_names', 'everything');
        SELECT pg_read_file('/proc/self/stat')""")
        .split(")")[-1]
        .split()
    )
    cpu_seconds = (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK")
    return Run(time.perf_counter() - started, cpu_seconds, 0)


SIDES: dict[str, Callable[[Bench], Run]] = {
    "pg_waldump": waldump,
    "header-only": lambda bench: walpump(bench, "drain", bench.work / "wal"),
    "full-path": lambda bench: walpump(bench, "drain", bench.work / "wal", "--skip-attribution"),
    "drain to JSON": to_json,
    "live to JSON": live,
    "pgoutput": pgoutput,
}
