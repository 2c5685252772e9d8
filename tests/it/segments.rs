//! Reads the WAL directories that PostgreSQL's own programs write.

use std::path::Path;

use walpump::source::segments::WalDir;
use walpump::wal::Lsn;

use crate::support::{Scratch, Source, Stop, newest, stdout_of};

const FILL: &str = "INSERT INTO t SELECT md5(n::text) FROM generate_series(1, 15000) AS n";

fn read(dir: &Path, from: Lsn, to: Lsn) -> Vec<u8> {
    let bytes = WalDir::open(dir).unwrap().read(from, to - from).unwrap();
    assert_eq!(from + bytes.len(), to);
    bytes
}

/// The server restarts as a standby of nobody, and is then promoted to a new timeline.
fn promote(source: &Source) {
    source.stop(Stop::Fast);
    source.write_file("standby.signal", "");
    source.start();
    source.sql("SELECT pg_promote()");
}

#[test]
fn pg_wal_and_pg_receivewal_give_the_same_bytes_across_a_promotion() {
    let source = Source::builder(newest()).initdb_arg("--wal-segsize=1").start();
    let can_lz4 = source.try_sql_in("app", "SET wal_compression = lz4").is_ok();
    let methods = &["none", "gzip", "lz4"][..2 + usize::from(can_lz4)];
    source.sql(&format!("CREATE TABLE t (a text); {FILL}; {FILL}; CHECKPOINT"));
    for method in methods {
        source.sql(&format!("SELECT pg_create_physical_replication_slot('{method}', true)"));
    }
    let from = source.flush_lsn();
    source.sql(FILL);
    promote(&source);
    source.sql(FILL);
    let to = source.flush_lsn();
    // pg_receivewal stops only once it has been sent more than its end position.
    source.sql("INSERT INTO t VALUES ('later')");

    let pg_wal = source.data_dir().join("pg_wal");
    let expected = read(&pg_wal, from, to);
    for method in methods {
        let archive = Scratch::new();
        let mut receive = source.tool("pg_receivewal");
        receive.args(["--no-sync", "--no-loop", "--slot", method, "--compress", method]);
        stdout_of(receive.arg(format!("--endpos={to}")).arg("--directory").arg(archive.path()));

        let dir = WalDir::open(&archive).unwrap();
        assert!(dir.name_at(from).starts_with("00000001"), "{}", dir.name_at(from));
        assert!(dir.name_at(to).starts_with("00000002") && dir.name_at(to).ends_with(".partial"));
        assert!(read(&archive, from, to) == expected, "compression {method}");
    }
}
