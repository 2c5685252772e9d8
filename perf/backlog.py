"""Makes a fixed backlog of WAL, with walpump stopped."""

import json
import os
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

from cluster import Cluster

WORKLOADS = Path(__file__).parent / "workloads"
CLIENTS = 32


@dataclass
class Backlog:
    start: str
    end: str
    bytes: int


def pgbench(cluster: Cluster, script: Path, transactions: int, checkpoint_s: float | None) -> None:
    each = str(max(1, transactions // CLIENTS))
    options = ["-n", "-M", "prepared", "-c", str(CLIENTS), "-j", "2", "-t", each]
    command = [str(cluster.bin / "pgbench"), *options, "-f", str(script), cluster.url]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as load:
        while load.poll() is None:
            try:
                load.wait(checkpoint_s)
            except subprocess.TimeoutExpired:
                cluster.sql("CHECKPOINT")
    if load.returncode:
        raise SystemExit("pgbench failed")


def build(
    walpump: Path, cluster: Cluster, work: Path, scale: float, checkpoint_s: float | None
) -> Backlog:
    """Also links the backlog's segments into `work/wal`. A finished backlog is used again."""
    saved = work / "backlog.json"
    if saved.exists():
        return Backlog(**json.loads(saved.read_text()))
    workload = WORKLOADS / "index-heavy"
    cluster.sql((workload / "schema.sql").read_text())
    cluster.sql("SELECT pg_create_physical_replication_slot('keep', true)")
    cluster.sql("CREATE PUBLICATION everything FOR ALL TABLES")
    catch_up = [
        str(walpump),
        *cluster.run_options(work / "state"),
        "--sink",
        "null",
        "--until-lsn",
        "current",
    ]
    subprocess.run(catch_up, check=True, stderr=subprocess.DEVNULL)
    cluster.sql("SELECT pg_create_logical_replication_slot('peer', 'pgoutput')")
    # The backlog starts and ends with a segment, so that every side reads the same bytes.
    cluster.sql("CHECKPOINT; SELECT pg_switch_wal()")
    start = cluster.sql("SELECT pg_current_wal_lsn()")
    subprocess.run(catch_up, check=True, stderr=subprocess.DEVNULL)
    pgbench(cluster, workload / "transaction.sql", int(320_000 * scale), checkpoint_s)
    end = cluster.sql("SELECT pg_switch_wal()")
    names = cluster.sql(f"SELECT pg_walfile_name('{start}'::pg_lsn + 1), pg_walfile_name('{end}')")
    first, last = names.split("|")
    (work / "wal").mkdir()
    for segment in (cluster.data / "pg_wal").iterdir():
        if len(segment.name) == len(first) and first <= segment.name <= last:
            os.link(segment, work / "wal" / segment.name)
    backlog = Backlog(start, end, int(cluster.sql(f"SELECT '{end}'::pg_lsn - '{start}'")))
    saved.write_text(json.dumps(asdict(backlog)))
    return backlog
