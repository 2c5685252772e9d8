//! Holds the fixtures to what their README says is in them.

use walpump::wal::Major;

use crate::support::{each_major, files_in, pg_tool, stdout_of, unpack_fixture};

const RESOURCE_MANAGERS: &str = "XLOG Transaction Storage Database Tablespace MultiXact RelMap \
    Standby Heap2 Heap Btree Hash Gin Gist Sequence SPGist BRIN CommitTs ReplicationOrigin \
    Generic LogicalMessage";
const OPERATIONS: &str = "SWITCH PREPARE COMMIT_PREPARED ABORT_PREPARED ASSIGNMENT MULTI_INSERT \
    CREATE_WAL_LOG CREATE_FILE_COPY FPI_FOR_HINT CHECKPOINT_SHUTDOWN PARAMETER_CHANGE";

#[test]
fn pg_waldump_finds_every_kind_of_record_in_each_fixture() {
    each_major(|major| {
        let dir = unpack_fixture(major);
        let files = files_in(&dir);
        let range = [&files[0], &files[files.len() - 1]];
        let dump = stdout_of(pg_tool(major, "pg_waldump").arg("--bkp-details").args(range));

        let methods = if major == Major::V16 { "pglz" } else { "pglz lz4 zstd" };
        let expected = (RESOURCE_MANAGERS.split(' ').map(|name| format!("rmgr: {name} ")))
            .chain(OPERATIONS.split(' ').map(|name| format!("desc: {name}")))
            .chain(methods.split(' ').map(|name| format!("method: {name}")))
            .chain(["subxacts: ".into(), "origin: node".into()]);
        let absent: Vec<_> = expected.filter(|text| !dump.contains(text)).collect();
        assert!(absent.is_empty(), "not in the fixture: {absent:?}");
    });
}
