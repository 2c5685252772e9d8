//! Input at and past the limits in `docs/operations.md`, under a cap on memory.

use std::collections::HashSet;
use std::fs;
use std::sync::Arc;

use walpump::catalog::{
    Catalog, Change, Charset, Column, Database, DescriptorLog, Entry, Event, LOG_FILE, LogHeader,
    Object, ObjectId, OutputFunction, Relation, RelationKind, ReplicaIdentity, Storage, Type,
    TypeForm,
};
use walpump::decode::Table;
use walpump::shadow::Owner;
use walpump::shadow::datadir::Landing;
use walpump::source::backup::Archive;
use walpump::stored::{append_frame, take_frame};
use walpump::wal::page::Cluster;
use walpump::wal::record::MAX_RECORD_BYTES;
use walpump::wal::{Locator, Lsn, Major, Oid, Rmgr, SegmentName, SegmentSize, SystemId};
use walpump::wal::{Timeline, Xid};

use crate::support::{
    Changes, Follower, Outcome, Scratch, Source, WalWriter, Walpump, files_below, newest,
    record_body,
};

const MEMORY_CAP: &str = "--data=500000000";
const SEGMENT_BYTES: usize = 1 << 20;
const START: Lsn = Lsn(SEGMENT_BYTES as u64);
const DATABASE: Oid = Oid(5);
const SCHEMA: Oid = Oid(2200);
const TEXT: Oid = Oid(25);
const JSONB: Oid = Oid(3802);
const TABLE: Oid = Oid(20_000);
const FILE: Locator = Locator { tablespace: Oid(1663), database: DATABASE, file: TABLE };
const VARLENA: Storage = Storage { length: -1, align: 4, by_value: false };

fn database() -> Database {
    let charset = Arc::new(Charset::Utf8);
    let (name, major) = ("app".into(), Major::V18);
    Database {
        oid: DATABASE,
        name,
        major,
        tablespace: FILE.tablespace,
        charset,
        money_decimals: Default::default(),
        has_current_descriptors: true,
    }
}

fn type_(oid: Oid, form: TypeForm) -> Change {
    let name = format!("type{oid}");
    let type_ = Type { schema: SCHEMA, name, storage: VARLENA, delimiter: b',', form };
    (ObjectId::Type(oid), Some(Object::Type(type_.into())))
}

/// [`TABLE`] is `t`, and any other is a row type.
fn relation(oid: Oid, parent: Oid, types: &[Oid]) -> Change {
    let column = |(&type_oid, name): (_, char)| Column {
        name: name.into(),
        type_oid,
        type_modifier: -1,
        builtin_type_name: None,
        storage: VARLENA,
        nullable: true,
        is_virtual: false,
        missing: None,
    };
    let relation = Relation {
        schema: SCHEMA,
        name: "t".into(),
        kind: if oid == TABLE { RelationKind::Table } else { RelationKind::RowType },
        file: (oid == TABLE).then_some(FILE),
        toast_file: None,
        identity: ReplicaIdentity::Full,
        key: Vec::new(),
        key_index: Oid::NONE,
        parent,
        rewrite_of: Oid::NONE,
        row_type: Oid::NONE,
        inherits: Vec::new(),
        non_heap_files: Vec::new(),
        columns: types.iter().zip('a'..).map(column).collect(),
    };
    (ObjectId::Relation(oid), Some(Object::Relation(relation.into())))
}

/// `t`, with one column, and the built-in objects.
fn table_of(column: Oid, mut objects: Vec<Change>) -> Vec<Change> {
    let base =
        |symbol: &str| TypeForm::Base(OutputFunction { library: None, symbol: symbol.into() });
    objects.extend([type_(TEXT, base("textout")), type_(JSONB, base("jsonb_out"))]);
    objects.push((ObjectId::Schema(SCHEMA), Some(Object::Schema("public".into()))));
    objects.push(relation(TABLE, Oid::NONE, &[column]));
    objects
}

/// `t` over `depth` types, each of which `wrap` makes from its own OID and the next one's.
fn chain(depth: u32, wrap: impl Fn(Oid, Oid) -> Vec<Change>) -> Vec<Change> {
    let oid = |level| if level == depth { TEXT } else { Oid(30_000 + level) };
    table_of(oid(0), (0..depth).flat_map(|level| wrap(oid(level), oid(level + 1))).collect())
}

fn domain(oid: Oid, base: Oid) -> Vec<Change> {
    vec![type_(oid, TypeForm::Domain { base, modifier: -1 })]
}

/// It has two fields, so the paths down a chain of these double at each level.
fn composite(oid: Oid, field: Oid) -> Vec<Change> {
    vec![type_(oid, TypeForm::Composite { relation: oid }), relation(oid, Oid::NONE, &[field; 2])]
}

fn plain(content: &[u8]) -> Vec<u8> {
    [&((content.len() as u32 + 4) << 2).to_le_bytes(), content].concat()
}

/// A varlena in lz4 that says it expands to `size`.
fn compressed(content: &[u8], size: usize) -> Vec<u8> {
    let header = (size as u32 | 1 << 30).to_le_bytes();
    let mut varlena = plain(&[&header, &*lz4_flex::block::compress(content)].concat());
    varlena[0] |= 2;
    varlena
}

fn tuple(values: &[&[u8]]) -> Vec<u8> {
    let mut data = Vec::new();
    for value in values {
        data.resize(data.len().next_multiple_of(4), 0);
        data.extend(*value);
    }
    [&[values.len() as u8, 0, 0, 0, 24, 0], &*data].concat()
}

fn composite_of(fields: &[&[u8]]) -> Vec<u8> {
    plain(&[&[0; 14], &*tuple(fields)].concat())
}

fn nested(depth: usize) -> Vec<u8> {
    (0..depth).fold(plain(b"x"), |inner, _| composite_of(&[&inner]))
}

/// WAL and a descriptor log, with no server behind them.
struct Input {
    dir: Scratch,
    wal: WalWriter,
    log: DescriptorLog,
}

impl Input {
    fn new(objects: Vec<Change>) -> Self {
        let segment_size = SegmentSize::new(SEGMENT_BYTES as u32).unwrap();
        let cluster = Cluster { major: Major::V18, system: SystemId(1), segment_size };
        let dir = Scratch::new();
        DescriptorLog::create(&dir.join(LOG_FILE), LogHeader { cluster, from: START }).unwrap();
        let log = DescriptorLog::open(&dir.join(LOG_FILE)).unwrap();
        let input = Self { dir, wal: WalWriter::new(cluster, START), log };
        input.note(
            START,
            DATABASE,
            Event::Attach { database: database(), horizon: Xid(3), objects },
        );
        input.note(START, DATABASE, Event::Start { from: START });
        input.note(Lsn::NONE, Oid::NONE, Event::OpenAtSegment { start: START, xids: Vec::new() });
        input
    }

    fn note(&self, at: Lsn, database: Oid, event: Event) {
        self.log.head().append(Entry { at, database, event }).unwrap();
    }

    fn insert(&mut self, xid: u32, top: Xid, value: &[u8]) {
        let body = record_body(top, Some((FILE, &tuple(&[value]))), &[0, 0, 0x08]);
        self.wal.record(Rmgr::HEAP, 0, Xid(xid), &body);
    }

    fn commit(&mut self, xid: u32, subxids: &[u32]) {
        let words = [&[0, 0, 0x03, DATABASE.0, 0, subxids.len() as u32], subxids].concat();
        let main: Vec<_> = words.into_iter().flat_map(u32::to_le_bytes).collect();
        self.wal.record(Rmgr::TRANSACTION, 0x80, Xid(xid), &record_body(Xid::NONE, None, &main));
    }

    fn with_row(mut self, value: &[u8]) -> Self {
        self.insert(1000, Xid::NONE, value);
        self.commit(1000, &[]);
        self
    }

    fn drain(&mut self, limits: &[&str]) -> Walpump {
        let size = self.wal.cluster.segment_size;
        self.wal.pad_to(size.ceil(self.wal.end()));
        for (index, segment) in self.wal.bytes.chunks(SEGMENT_BYTES).enumerate() {
            let name =
                SegmentName::holding(self.wal.start + index * SEGMENT_BYTES, Timeline(1), size);
            fs::write(self.dir.join(name.to_string()), segment).unwrap();
        }
        let drain = Walpump::limited("drain", limits).arg(self.dir.path());
        drain.option("--descriptors", self.dir.join(LOG_FILE)).args(["--encoders", "1"])
    }

    fn decode(mut self) -> Outcome {
        self.drain(&[MEMORY_CAP]).run()
    }

    fn count_rows(mut self, limits: &[&str]) -> u64 {
        let report = self.dir.join("report.json");
        self.drain(limits).args(["--sink", "null"]).option("--report", &report).run().succeeds();
        let report: serde_json::Value = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
        report["rows"].as_u64().unwrap()
    }

    fn timeline(&self) -> Outcome {
        Walpump::limited("timeline", &[MEMORY_CAP])
            .arg("t")
            .option("--state", self.dir.path())
            .run()
    }
}

#[track_caller]
fn only_value(outcome: Outcome) -> String {
    let changes = Changes::parse(&outcome.succeeds().stdout);
    assert_eq!(changes.row_summaries().len(), 1);
    changes.lines.last().unwrap()["new"]["a"].as_str().unwrap().into()
}

#[test]
fn a_record_takes_memory_as_it_arrives_and_one_over_the_limit_is_refused() {
    let cut_short = |length| {
        let mut input = Input::new(table_of(TEXT, Vec::new())).with_row(&plain(b"before"));
        input.wal.unfinished(length, SEGMENT_BYTES / 8192);
        input.decode()
    };
    assert_eq!(only_value(cut_short(MAX_RECORD_BYTES)), "before");
    cut_short(MAX_RECORD_BYTES + 1).exits_with(3).says("bad record length 1073741825");
}

#[test]
fn a_segment_whose_lengths_could_wrap_the_position_is_refused() {
    let mut input = Input::new(Vec::new());
    input.wal.start = Lsn(0xFFFF_FFFF_F000_0000);
    input.wal.unfinished(MAX_RECORD_BYTES, 2);
    input.decode().exits_with(3).says("is not named like a segment");
}

#[test]
fn nested_values_print_until_their_text_is_too_long() {
    let decode =
        |depth| Input::new(chain(depth, composite)).with_row(&nested(depth as usize)).decode();
    let quoted = |text: String| format!("(\"{}\",)", text.replace('"', "\"\""));
    assert!(only_value(decode(18)) == (1..18).fold("(x,)".into(), |text, _| quoted(text)));
    for depth in [31, 64] {
        decode(depth).exits_with(3).says("column a").says("its text is over 1 GiB");
    }
    decode(65).exits_with(3).says("nests over 64").says("--exclude-table public.t");
}

#[test]
fn a_small_jsonb_whose_numbers_would_print_as_gigabytes_is_refused() {
    let count = 200_000u32;
    // The most digits on both sides of the point: 147,456 characters.
    let (entry, number) = (0x1000_0008u32.to_le_bytes(), plain(&[0xFF, 0x3F, 0xFF, 0x7F]));
    let repeated = |bytes: &[u8]| bytes.repeat(count as usize);
    let jsonb =
        [&(0x4000_0000 | count).to_le_bytes(), &*repeated(&entry), &repeated(&number)].concat();
    let mut input =
        Input::new(table_of(JSONB, Vec::new())).with_row(&compressed(&jsonb, jsonb.len()));
    input.drain(&["--data=6000000000"]).run().exits_with(3).says("its text is over 1 GiB");
}

#[test]
fn compressed_values_get_no_memory_on_their_own_word() {
    let (sound, liar) = (compressed(&[b'x'; 99], 99), compressed(b"x", (1 << 30) - 1));
    let decode = |objects, value: &[u8]| Input::new(objects).with_row(value).decode().exits_with(3);
    decode(table_of(TEXT, Vec::new()), &liar).says("do not expand to the 1073741823");
    decode(chain(1, composite), &composite_of(&[&sound, &liar])).says("expand to over 1 GiB");
}

#[test]
fn types_may_nest_to_any_depth() {
    let decode = |objects, value: &[u8]| only_value(Input::new(objects).with_row(value).decode());
    assert_eq!(decode(chain(30_000, domain), &plain(b"x")), "x");
    assert_eq!(decode(chain(30_000, composite), &composite_of(&[])), "(,)");

    let table = |depth| {
        let mut catalog = Catalog::new(database());
        chain(depth, composite).into_iter().for_each(|change| drop(catalog.apply(change)));
        Table::build(&catalog, TABLE).unwrap()
    };
    assert!(table(60).prints_old_rows_like(&table(60)));
    assert!(!table(60).prints_old_rows_like(&table(59)));
}

#[test]
fn what_the_server_nests_deeply_is_delivered_as_it_prints_it() {
    let source = Source::new(newest());
    source.sql(
        r"CREATE TYPE c0 AS (v int); CREATE DOMAIN d0 AS jsonb;
          SELECT format('CREATE TYPE c%s AS (v c%s); CREATE DOMAIN d%1$s AS d%2$s', n, n - 1)
          FROM generate_series(1, 100) n \gexec
          CREATE TABLE t (id int PRIMARY KEY, deep c100, whole c3, document d100)",
    );
    let follower = Follower::to_file(&source);
    follower.catch_up();
    source.sql(
        "INSERT INTO t VALUES (1, ROW(ROW(ROW(NULL))), ROW(ROW(ROW(ROW(7)))),
             (repeat('[', 5000) || repeat(']', 5000))::jsonb)",
    );
    follower.catch_up();
    assert_eq!(follower.changes().row_summaries().len(), 1);
    follower.assert_equals_source();
}

#[test]
fn descriptors_that_refer_to_themselves_are_refused() {
    let own = Oid(30_000);
    let array = vec![type_(own, TypeForm::Array { element: own })];
    let multirange = vec![type_(own, TypeForm::Multirange { range: own })];
    let mut own_parent = table_of(TEXT, Vec::new());
    own_parent.push(relation(TABLE, TABLE, &[TEXT]));
    for (objects, cause) in [
        (table_of(own, domain(own, own)), "does not describe type 30000"),
        (table_of(own, multirange), "does not describe type 30000"),
        (table_of(own, array), "the array's header is damaged"),
        (table_of(own, composite(own, own)), "nests over 64"),
        (own_parent, "its key or its parent"),
    ] {
        let mut value = nested(70);
        value[4] = 9;
        let input = Input::new(objects).with_row(&value);
        assert!(input.timeline().succeeds().stdout.contains("found as public.t"));
        input.decode().exits_with(3).says(cause);
    }
}

#[test]
fn entries_of_a_database_that_is_not_followed_are_passed_over() {
    let mut input = Input::new(table_of(TEXT, Vec::new())).with_row(&plain(b"x"));
    let (end, changes) = (input.wal.end(), table_of(TEXT, Vec::new()));
    let commit = Event::Commit { top: Xid(999), first_touch: START, changes };
    input.note(START + 8, Oid(6), commit);
    // A database that is yet to start makes the decoder read the log at once.
    let database = Database { oid: Oid(7), ..database() };
    input.note(end, Oid(7), Event::Attach { database, horizon: Xid(3), objects: Vec::new() });
    assert_eq!(only_value(input.drain(&[MEMORY_CAP]).run()), "x");

    input.note(end, DATABASE, Event::Detached);
    input.timeline().exits_with(2).says("no table t is known");
}

#[test]
fn an_entry_that_names_two_databases_is_damage() {
    let input = Input::new(table_of(TEXT, Vec::new())).with_row(&plain(b"x"));
    input.note(START, DATABASE, Event::Moved(Database { oid: Oid(6), ..database() }));
    input.decode().exits_with(3).says("is damaged at byte");
}

#[test]
fn a_stored_file_is_not_trusted_with_a_size() {
    let mut input = Input::new(Vec::new()).with_row(&plain(b"x"));
    let log = input.dir.join(LOG_FILE);
    fs::remove_file(&log).unwrap();
    std::os::unix::fs::symlink("/dev/zero", log).unwrap();
    input.drain(&[MEMORY_CAP]).run().exits_with(3).says("descriptors.log is damaged, or is not");

    let segment_size = |bytes: u32| {
        let mut frame = Vec::new();
        append_frame(&mut frame, &bytes);
        take_frame::<SegmentSize>(&mut &*frame).ok().map(SegmentSize::bytes)
    };
    assert_eq!([0, 1 << 24].map(segment_size), [None, Some(1 << 24)]);
}

#[test]
fn a_backup_cannot_rename_a_file_through_an_extension_header() {
    let mut archive = tar::Builder::new(Vec::new());
    for (kind, name, content) in [(b'L', "long", "global/1260"), (b'0', "PG_VERSION", "18")] {
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(tar::EntryType::new(kind));
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, content.as_bytes()).unwrap();
    }
    let dir = Scratch::new();
    let owner = &Owner::prepare_state_dir(&dir).unwrap();
    let landing = Landing { dir: &dir, owner, kept: HashSet::new() };
    landing.unpack(Archive::DataDirectory, &*archive.into_inner().unwrap()).unwrap();
    assert_eq!(files_below(&dir), [dir.join("PG_VERSION")]);
}

#[test]
fn as_many_transactions_as_a_server_can_run_may_be_open() {
    let (mut input, xids) = (Input::new(table_of(TEXT, Vec::new())), 1000..1000 + 262_143);
    xids.clone().for_each(|xid| input.insert(xid, Xid::NONE, &plain(b"x")));
    xids.for_each(|xid| input.commit(xid, &[]));
    assert_eq!(input.count_rows(&[MEMORY_CAP]), 262_143);
}

#[test]
fn a_transaction_may_have_any_number_of_subtransactions() {
    let (mut input, subxids) =
        (Input::new(table_of(TEXT, Vec::new())), Vec::from_iter(1001..301_001));
    subxids.iter().for_each(|&xid| input.insert(xid, Xid(1000), &plain(b"x")));
    input.commit(1000, &subxids);
    assert_eq!(input.count_rows(&[MEMORY_CAP]), 300_000);
}

#[test]
fn spilled_transactions_are_bounded_by_the_hard_limit_on_open_files() {
    let (mut input, value) = (Input::new(table_of(TEXT, Vec::new())), plain(&[b'x'; 60_000]));
    (1000..2000).for_each(|xid| input.insert(xid, Xid::NONE, &value));
    (1000..2000).for_each(|xid| input.commit(xid, &[]));
    let refused = input.drain(&[MEMORY_CAP, "--nofile=64:64"]).run();
    refused.exits_with(1).says("cannot spill").says("ulimit -n");
    assert_eq!(input.count_rows(&[MEMORY_CAP, "--nofile=64:512"]), 1000);
}
