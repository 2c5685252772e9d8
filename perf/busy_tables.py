"""The scenario in which many tables have rows for ClickHouse at once."""

import subprocess
import time
from functools import partial
from statistics import mean

import clickhouse
from cluster import Cluster
from figures import line, spread
from process import quietly, started
from rig import Rig, scratch

TABLES = 1000
ROWS_EACH = 10
POLL_SECONDS = 0.02
CREATE = "CREATE TABLE t%s (id serial PRIMARY KEY, amount integer, note text)"
INSERT = f"INSERT INTO t%s (amount, note) SELECT n, n FROM generate_series(1, {ROWS_EACH}) n"


def busy_tables(rig: Rig) -> dict[str, list[float]]:
    """A round is one commit to every table, timed until ClickHouse has all its rows."""
    tables = round(TABLES * rig.scale)
    with (
        scratch(rig.work) as home,
        Cluster(rig.pg_bin, home / "source").running() as source,
        clickhouse.serving(rig.work) as server,
    ):

        def in_each(statement: str) -> None:
            loop = f"FOR n IN 1..{tables} LOOP EXECUTE format('{statement}', n); END LOOP"
            source.sql(f"DO $$ BEGIN {loop}; END $$")

        def inserted() -> int:
            return int(
                server.sql("SELECT sum(value) FROM system.events WHERE event = 'InsertedRows'")
            )

        def one_round() -> float:
            expected = inserted() + tables * ROWS_EACH
            in_each(INSERT)
            begun = time.perf_counter()
            while inserted() < expected:
                if walpump.poll() is not None:
                    raise SystemExit("walpump stopped early")
                time.sleep(POLL_SECONDS)
            return time.perf_counter() - begun

        in_each(CREATE)
        for database in ("recorded", "live"):
            server.sql(f"CREATE DATABASE {database}")
        inserts: list[clickhouse.Request] = []
        with server.recording(inserts) as port:
            sink = clickhouse.sink_url(port, "recorded")
            catch_up = rig.run_command(source, home / "recorded", sink, "current")
            quietly(catch_up)
            in_each(INSERT)
            quietly(catch_up)
        run = partial(
            rig.run_command, source, home / "live", clickhouse.sink_url(server.port, "live")
        )
        quietly(run("current"))
        results: dict[str, list[float]] = {"walpump": [], "ClickHouse alone": []}
        with started(run(None), subprocess.DEVNULL) as walpump:
            # This one creates the tables.
            one_round()
            for _ in range(rig.runs):
                results["walpump"].append(one_round())
                results["ClickHouse alone"].append(server.repeat(inserts))
    print(f"Seconds for {len(inserts):,} inserts into {tables:,} tables")
    for name, seconds in results.items():
        line(name, spread(seconds, 2))
    line("ratio", f"{mean(results['walpump']) / mean(results['ClickHouse alone']):.2f}")
    return results
