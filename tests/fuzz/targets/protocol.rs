//! Protocol messages: a server's to each kind of session, and a standby's to the walsender.
//!
//! The first piece chooses the session. Each other is a tag and a body, and gets its length here.
#![no_main]

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, LazyLock, Mutex};
use std::{fs, thread};

use libfuzzer_sys::fuzz_target;
use walpump::catalog::Catalog;
use walpump::error::Result;
use walpump::pgwire::{ConnInfo, Connection, Reply, frame};
use walpump::pump::Chunk;
use walpump::runtime::{Stop, ring};
use walpump::shadow::wal::{Compactor, Origin};
use walpump::shadow::{Capture, DATA_DIR, Owner, PORT, WALSENDER_PORT, Walsender, socket_path};
use walpump::source::backup::BaseBackup;
use walpump::source::stream::{Stream, StreamPositions};
use walpump::wal::frame::Cursor;
use walpump::wal::page::Cluster;
use walpump::wal::{Lsn, Major, SegmentSize, SystemId, Timeline};
use walpump_fuzz::{build_tables, join, scratch, split, start};

type Session = fn() -> Result<()>;

/// Each session with what its peer might say: a message to a line.
const SESSIONS: [(Session, &str); 5] = [
    (
        queries,
        "Sa\0b\0\nK\nZI\nT\nD1|~|t\nC\nZI\n1\n2\nDx\nC\nEC0A000\0Mno\0Hh\0\nZI\nH\ndx\nc\nC\nZI",
    ),
    (
        stream,
        "ZI\nD1|2|0/30\nC\nZI\nDname|1\t0/18\twhy\nC\nZI\nDphysical|0/8|1\nC\nZI\n\
         W\ndw\0\0\0\0\0\0\0\x10\0\0\0\0\0\0\0\x30any timeWAL data\nc\nC\nZI\n\
         W\ndk\0\0\0\0\0\0\0\x30any time\x01\nEC58P01\0",
    ),
    (
        backup,
        "ZI\nD0/28|1\nC\nD16400|/path|12\nD~|~|99\nC\nH\ndn16400.tar\0/path\0\nddtar\ndp12345678\n\
         dnbase.tar\0\0\nddtar\nc\nD0/100|1\nC\nZI",
    ),
    (
        capture,
        "ZI\nC\nZI\nD5|app|1663|UTF8|18\nC\nZI\nD16400\nC\nZI\n\
         D16400|2200|public|t|r|p|0|16400|0|16403|d|~|0|16402|2\nC\nD16400|16405|t|f|t|1|1\nC\n\
         D16400|1|a|23|-1|integer|4|i|t|t|f|f|~\nD16400|2|b|16410|-1|~|4|i|t|f|f|t|~\nC\nZI\n\
         D23|11|pg_catalog|int4|4|i|t|44|b|0|-1|~|int4out\n\
         D16410|2200|public|d|4|i|t|44|d|16411|-1|~|enum_out\n\
         D16411|2200|public|e|4|i|t|44|e|0|-1|~|enum_out\nC\nD16411|16412|sad\nC\nZI\nDsad\nC\nZI",
    ),
    (
        standby,
        "QIDENTIFY_SYSTEM\0\nQTIMELINE_HISTORY 2\0\nQSTART_REPLICATION 0/10 TIMELINE 1\0\n\
         dr\0\0\0\0\0\0\0\x18\0\0\0\0\0\0\0\x18\0\0\0\0\0\0\0\x18any time\0\nc\nX",
    ),
];
const LOGINS: [&[&str]; 4] = [
    &["R\0\0\0\0"],
    &["R\0\0\0\x03", "R\0\0\0\0"],
    &["R\0\0\0\x05salt", "R\0\0\0\0"],
    &["R\0\0\0\x0ASCRAM-SHA-256\0\0", "R\0\0\0\x0Br=nonce,s=c2FsdA==,i=1"],
];

static SCRIPT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// A server on a socket of our own, which says [`SCRIPT`] to whoever connects, and no more.
static SERVER: LazyLock<ConnInfo> = LazyLock::new(|| {
    let listener = UnixListener::bind(socket_path(&scratch(""), PORT)).unwrap();
    thread::spawn(move || {
        // The client may still be writing to the last few.
        let mut open = VecDeque::new();
        for mut socket in listener.incoming().flatten() {
            _ = socket.write_all(&SCRIPT.lock().unwrap());
            _ = socket.shutdown(Shutdown::Write);
            open.push_front(socket);
            open.truncate(2);
        }
    });
    let host = scratch("");
    ConnInfo::parse(&format!("host='{}' port={PORT} user=u password=p", host.display())).unwrap()
});

fn cluster() -> Cluster {
    let segment_size = SegmentSize::new(16 << 20).unwrap();
    Cluster { major: Major::V18, system: SystemId(1), segment_size }
}

fn queries() -> Result<()> {
    let mut connection = Connection::open(&SERVER)?;
    for row in connection.simple("SELECT")? {
        (0..=row.len()).for_each(|column| _ = (row.opt::<Lsn>(column), row.flag(column)));
    }
    _ = connection.pipeline(&[("SELECT $1", &["x"]), ("SELECT", &[])]);
    connection.send("COPY")?;
    while connection.next_reply()? != Reply::Ready {}
    connection.query("SELECT $1", &["x"]).map(drop).map_err(Into::into)
}

fn stream() -> Result<()> {
    let positions = StreamPositions::default();
    let mut stream = Stream::open(&SERVER, cluster(), Some("slot"), &positions, Lsn(0x10))?;
    stream.keep_wal(Lsn(0x10))?;
    // With no consumer, the stream ends once these are full.
    let (chunks, _) = ring((0..3).map(|_| Chunk::default()));
    stream.run(chunks, &Stop::default())
}

fn backup() -> Result<()> {
    let mut backup = BaseBackup::start(&SERVER, &|| true)?;
    while backup.next_archive()?.is_some() {}
    backup.finish().map(drop)
}

fn capture() -> Result<()> {
    let mut capture = Capture::new(Connection::open(&SERVER)?, None)?;
    let mut catalog = Catalog::new(capture.database()?);
    capture.read_all()?.into_iter().for_each(|change| _ = catalog.apply(change));
    build_tables(&catalog);
    Ok(())
}

fn standby() -> Result<()> {
    static WALSENDER: LazyLock<Walsender> = LazyLock::new(|| {
        let state = scratch("state");
        let owner = Owner::prepare_state_dir(&state).unwrap();
        // A shadow that has yet to begin.
        fs::create_dir_all(state.join(DATA_DIR).join("pg_wal")).unwrap();
        fs::write(state.join(DATA_DIR).join("backup_label"), "").unwrap();
        let (pump_start, consistent_from) =
            (Cursor { next: Lsn(0x28), previous: Lsn::NONE }, Lsn::MAX);
        let origin =
            Origin { cluster: cluster(), pump_start, timeline: Timeline(2), consistent_from };
        let wal = Compactor::open(&state, &origin).unwrap().wal;
        Walsender::listen(&state, &owner, wal, Arc::default()).unwrap()
    });
    LazyLock::force(&WALSENDER);
    let mut socket = UnixStream::connect(socket_path(&scratch("state"), WALSENDER_PORT))?;
    // A client's first message has no tag.
    socket.write_all(SCRIPT.lock().unwrap().get(1..).unwrap_or_default())?;
    socket.shutdown(Shutdown::Write)?;
    io::copy(&mut socket, &mut io::sink())?;
    Ok(())
}

/// Columns have `|` between them, and `~` is NULL.
fn data_row(text: &[u8]) -> Vec<u8> {
    let columns = text.split(|&byte| byte == b'|');
    let mut body = (columns.clone().count() as u16).to_be_bytes().to_vec();
    for column in columns {
        let (length, bytes) =
            if column == b"~" { (-1, &[][..]) } else { (column.len() as i32, column) };
        body.extend(length.to_be_bytes().iter().chain(bytes));
    }
    body
}

fn run(input: &[u8]) {
    let ((session, messages), mut script) = (split(input), Vec::new());
    for message in messages {
        match message {
            [] => {}
            [0, unframed @ ..] => script.extend(unframed),
            [1, row @ ..] => frame::append(&mut script, b'D', &[row]),
            [b'D', text @ ..] => frame::append(&mut script, b'D', &[&data_row(text)]),
            [tag, body @ ..] => frame::append(&mut script, *tag, &[body]),
        }
    }
    *SCRIPT.lock().unwrap() = script;
    _ = SESSIONS[usize::from(*session.first().unwrap_or(&0)) % SESSIONS.len()].0();
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (session, (_, script)) in (0..).zip(SESSIONS) {
        seeds.extend(
            LOGINS.map(|login| join(&[session], login.iter().copied().chain(script.lines()))),
        );
    }
    seeds
}

fuzz_target!(init: start(seeds), |input: &[u8]| run(input));
