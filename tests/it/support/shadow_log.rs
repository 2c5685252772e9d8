//! Tells what a healthy shadow logs from a complaint.

const COMPLAINTS: [&str; 4] = ["WARNING:", "ERROR:", "FATAL:", "PANIC:"];

/// What any standby logs when it, or the server that feeds it, comes or goes, and what one
/// logs whose tablespaces are inside its own directory.
const ROUTINE: [&str; 10] = [
    // Capture's session, when walpump is killed.
    "connection to client lost",
    // A login that a shutdown interrupts.
    "canceling authentication due to timeout",
    "found in pg_tblspc",
    "due to unexpected postmaster exit",
    "the database system is ",
    "due to administrator command",
    "could not connect to the primary server",
    "could not receive data from WAL stream",
    "could not send data to WAL stream",
    "server closed the connection unexpectedly",
];

/// This is how a standby finds the end of its own files. In WAL that it is sent, it is damage.
const NOT_A_RECORD: [&str; 10] = [
    "incorrect resource manager",
    "incorrect prev-link",
    "invalid record length",
    "invalid resource manager",
    "invalid magic number",
    "invalid info bits",
    "invalid contrecord length",
    "no contrecord flag",
    "contrecord is requested",
    "unexpected pageaddr",
];
const STREAM_STARTS: [&str; 2] = ["started streaming WAL", "restarted WAL streaming"];
const STREAM_ENDS: [&str; 6] = [
    "entering standby mode",
    "terminating walreceiver",
    "replication terminated by primary",
    "could not receive data from WAL stream",
    "could not send data to WAL stream",
    "could not send end-of-streaming message",
];

/// Replay may cancel a session that prints extension types, or whose database moves. But capture
/// reads only while replay is parked, so a conflict with one of its statements means a broken hold.
const CONFLICT: &str = "due to conflict with recovery";
const IN_CAPTURE: &str = "= ANY ($1)";

pub fn first_complaint(log: &str) -> Option<String> {
    let log = log.replace("\n\t", " ");
    let has = |entry: &str, marks: &[&str]| marks.iter().any(|mark| entry.contains(mark));
    let (mut entries, mut is_streaming) = (log.lines(), false);
    while let Some(entry) = entries.next() {
        is_streaming = has(entry, &STREAM_STARTS) || is_streaming && !has(entry, &STREAM_ENDS);
        let is_complaint = if entry.contains(CONFLICT) {
            statement_of(entry, entries.clone()).is_some_and(|it| it.contains(IN_CAPTURE))
        } else {
            has(entry, &COMPLAINTS) && !has(entry, &ROUTINE)
                || is_streaming && has(entry, &NOT_A_RECORD)
        };
        if is_complaint {
            return Some(entry.to_owned());
        }
    }
    None
}

/// An error's statement is among the next entries of the same process.
fn statement_of<'a>(error: &str, later: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let process = &error[error.find('[')?..=error.find(']')?];
    later.filter(|entry| entry.contains(process)).take(4).find(|entry| entry.contains("STATEMENT:"))
}

#[test]
fn bad_records_and_conflicts_pass_only_where_a_healthy_shadow_has_them() {
    let streams = "[2] LOG:  started streaming WAL from primary at 0/1000000 on timeline 1\n";
    let is_cut_off =
        "[2] FATAL:  could not receive data from WAL stream: server closed\n\tdetail\n";
    let bad_link = "[1] LOG:  record with incorrect prev-link 0/0 at 0/1000028\n";
    let conflict = "[3] ERROR:  canceling statement due to conflict with recovery\n\
                    [3] DETAIL:  User query might have needed to see row versions.\n[3] STATEMENT:  ";
    for (entries, is_healthy) in [
        (&[bad_link, streams, is_cut_off, bad_link][..], true),
        (&[streams, bad_link], false),
        (&[conflict, "SHOW walpump.batch\n"], true),
        (&[conflict, "SELECT oid\n\tFROM pg_class WHERE oid = ANY ($1)\n"], false),
    ] {
        assert_eq!(first_complaint(&entries.concat()).is_none(), is_healthy, "{entries:?}");
    }
}
