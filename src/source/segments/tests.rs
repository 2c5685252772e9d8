//! Directories as people have them, made from a fixture and the real compression programs.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use tempfile::TempDir;

use super::WalDir;
use crate::error::{Class, Error, Result};
use crate::wal::{Lsn, Major, SegmentName, SegmentSize, Timeline};

const MIB: usize = 1 << 20;
const PROGRAMS: [(&str, &str); 3] = [("gzip", ".gz"), ("lz4", ".lz4"), ("zstd", ".zst")];

/// The first segments of the fixture that crosses 2/0, and a directory to lay them out in.
struct Case {
    dir: TempDir,
    segments: Vec<Vec<u8>>,
}

fn start(index: usize) -> Lsn {
    Lsn(0x1_FFE0_0000) + index * MIB
}

fn name(timeline: u32, index: usize) -> String {
    let size = SegmentSize::new(1 << 20).unwrap();
    SegmentName::holding(start(index), Timeline(timeline), size).to_string()
}

fn pipe(program: &str, flags: &str, input: &[u8]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    Command::new(program).arg(flags).stdin(file.reopen().unwrap()).output().unwrap()
}

fn compress(program: &str, bytes: &[u8]) -> Vec<u8> {
    // pg_receivewal writes lz4 in blocks of 64 KiB.
    let output = pipe(program, if program == "lz4" { "-cB4" } else { "-c" }, bytes);
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

fn read_from(dir: &WalDir, from: Lsn) -> Result<Vec<u8>> {
    let (mut reader, mut bytes, mut buffer) = (dir.reader(from), Vec::new(), vec![0; 100_003]);
    while let read @ 1.. = reader.fill(&mut buffer)? {
        assert!((from + bytes.len()).0 as usize % MIB + read <= MIB, "read across segments");
        bytes.extend(&buffer[..read]);
        assert_eq!(reader.position(), from + bytes.len());
    }
    assert_eq!(reader.fill(&mut buffer), Ok(0), "the end did not last");
    Ok(bytes)
}

#[track_caller]
fn assert_error(error: &Error, class: Class, texts: &[&str]) {
    assert_eq!(error.class(), class, "{error}");
    assert!(texts.iter().all(|text| error.to_string().contains(text)), "{texts:?} in: {error}");
}

impl Case {
    fn new() -> Self {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/pg17");
        let packed = |index| fs::File::open(fixture.join(name(1, index) + ".zst")).unwrap();
        let segments = (0..4).map(|index| zstd::decode_all(packed(index)).unwrap()).collect();
        Self { dir: TempDir::new().unwrap(), segments }
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.dir.path().join(name), bytes).unwrap();
    }

    fn add(&self, timeline: u32, indexes: impl IntoIterator<Item = usize>) {
        for index in indexes {
            self.write(&name(timeline, index), &self.segments[index]);
        }
    }

    fn open(&self) -> WalDir {
        WalDir::open(self.dir.path()).unwrap()
    }

    fn read(&self) -> Result<Vec<u8>> {
        let dir = WalDir::open(self.dir.path())?;
        read_from(&dir, dir.start())
    }

    #[track_caller]
    fn assert_reads(&self, expected: &[u8]) {
        let bytes = self.read().unwrap();
        assert!(bytes == expected, "read {} bytes, expected {}", bytes.len(), expected.len());
    }

    fn timelines(&self) -> Vec<u32> {
        let dir = self.open();
        let timeline = |index| SegmentName::parse(&dir.name_at(start(index))).unwrap().timeline.0;
        (0..4).map(timeline).collect()
    }
}

#[test]
fn every_form_gives_the_same_bytes_from_any_position() {
    let case = Case::new();
    case.add(1, [0]);
    for ((program, suffix), index) in PROGRAMS.into_iter().zip(1..) {
        let halves = case.segments[index].split_at(300_000);
        let two_frames = [compress(program, halves.0), compress(program, halves.1)].concat();
        case.write(&(name(1, index) + suffix), &two_frames);
    }
    let (dir, all) = (case.open(), case.segments.concat());
    assert_eq!((dir.cluster().major, dir.start()), (Major::V17, start(0)));
    for offset in [0, 17, MIB, MIB + 8192, 2 * MIB + 300_000, 4 * MIB - 1, 4 * MIB] {
        assert!(read_from(&dir, start(0) + offset).unwrap() == all[offset..], "from {offset}");
    }
}

#[test]
fn compression_is_recognised_without_its_suffix() {
    let case = Case::new();
    for (index, (program, _)) in PROGRAMS.into_iter().enumerate() {
        case.write(&name(1, index), &compress(program, &case.segments[index]));
    }
    case.assert_reads(&case.segments[..3].concat());
}

#[test]
fn a_cut_stream_gives_all_that_its_own_program_can_recover() {
    for (program, suffix) in PROGRAMS {
        let case = Case::new();
        case.add(1, [0]);
        let packed = compress(program, &case.segments[1]);
        let cuts = (0..packed.len()).step_by(packed.len() / 7);
        for cut in cuts.chain([1, 5, 11, packed.len() - 9, packed.len() - 1]) {
            case.write(&format!("{}{suffix}.partial", name(1, 1)), &packed[..cut]);
            let bytes = case.read().unwrap();
            let recovered = pipe(program, "-dc", &packed[..cut]).stdout.len();
            assert!(bytes.len() >= MIB + recovered, "{program} cut at {cut}");
            assert!(case.segments.concat().starts_with(&bytes), "{program} cut at {cut}");
        }
        assert_eq!(case.open().name_at(start(1) + 5), name(1, 1) + ".partial");
    }
}

#[test]
fn a_cut_stream_that_is_not_named_partial_is_refused_wherever_it_stands() {
    for ((program, suffix), index) in PROGRAMS.into_iter().flat_map(|it| [0, 1, 2].map(|i| (it, i)))
    {
        let case = Case::new();
        case.add(1, (0..3).filter(|&other| other != index));
        let (file, packed) = (name(1, index) + suffix, compress(program, &case.segments[index]));
        let first_frame = compress(program, &case.segments[index][..300_000]);
        for bytes in [&[], &packed[..30], &packed[..packed.len() / 2], &first_frame] {
            case.write(&file, bytes);
            assert_error(&case.read().unwrap_err(), Class::Permanent, &[&file, "good copy"]);
        }
    }
}

#[test]
fn reading_ends_at_a_short_file_or_a_gap_and_later_files_are_listed() {
    let case = Case::new();
    case.add(1, [0, 1, 3]);
    case.assert_reads(&case.segments[..2].concat());
    let dir = case.open();
    assert_eq!((dir.path_at(start(2)), dir.name_at(start(2))), (None, name(1, 2)));
    assert_eq!(dir.starts_after(start(0)).collect::<Vec<_>>(), [start(1), start(3)]);

    case.write(&name(1, 0), &case.segments[0][..9000]);
    case.assert_reads(&case.segments[0][..9000]);
}

#[test]
fn unused_files_are_skipped_at_the_start_and_not_expected_at_the_end() {
    let case = Case::new();
    case.write(&name(1, 0), &vec![0; MIB]);
    case.write(&name(1, 1), &case.segments[0]);
    assert_error(&case.read().unwrap_err(), Class::Usage, &["only recycled or empty"]);

    case.add(1, [2, 3]);
    case.write(&name(1, 4), &case.segments[1]);
    case.write(&name(1, 5), &vec![0; MIB]);
    case.write(&(name(1, 0) + ".00000028.backup"), b"START WAL LOCATION");
    case.write("xlogtemp.123", &case.segments[0]);
    fs::create_dir(case.dir.path().join(name(2, 0))).unwrap();
    let dir = case.open();
    assert_eq!((dir.start(), dir.expected_bytes()), (start(2), 2 << 20));
    assert!(dir.read_all().unwrap() == case.segments[2..].concat());
}

#[test]
fn of_several_forms_the_one_with_most_wal_is_read() {
    let case = Case::new();
    let stale = |index: usize| [&case.segments[index][..9000], &vec![0; MIB - 9000]].concat();
    let forms = [
        ("", case.segments[0][..9000].to_vec(), ".zst", compress("zstd", &case.segments[0])),
        (".gz", b"not gzip at all".to_vec(), ".lz4", compress("lz4", &case.segments[1])),
        (".partial", case.segments[2].clone(), ".zst", compress("zstd", &case.segments[2])),
        (".partial", stale(3), ".partial.gz", compress("gzip", &case.segments[3])),
    ];
    for (index, (worse, worse_bytes, better, better_bytes)) in forms.into_iter().enumerate() {
        case.write(&(name(1, index) + worse), &worse_bytes);
        case.write(&(name(1, index) + better), &better_bytes);
        assert!(case.open().path_at(start(index)).unwrap().ends_with(name(1, index) + better));
    }
    case.assert_reads(&case.segments.concat());
}

#[test]
fn the_newest_timeline_is_followed_through_its_history() {
    let case = Case::new();
    case.add(1, 0..4);
    case.add(2, 1..4);
    case.add(3, [3]);
    assert_eq!(case.timelines(), [1, 2, 2, 3]);

    // Timeline 2 was abandoned, and the first file of timeline 3 is missing.
    let history = format!("# comment\n1\t{}\tno recovery target specified\r\n\n", start(2) + 5000);
    case.write("00000003.history.gz", &compress("gzip", history.as_bytes()));
    assert_eq!(case.timelines(), [1, 1, 3, 3]);
    case.assert_reads(&case.segments[..2].concat());

    case.write("00000003.history", format!("1\t{}\n2\t{}\n", start(1), start(3)).as_bytes());
    case.write("00000004.history", format!("1\t{}\n", start(1)).as_bytes());
    assert_eq!(case.timelines(), [1, 2, 2, 3]);

    for bad in ["1\t0/1\n2\tsoon\n", "2\t0/1\n1\t0/2\n", "1\t0/1\n3\t0/2\n"] {
        case.write("00000003.history", bad.as_bytes());
        assert_error(&case.read().unwrap_err(), Class::Permanent, &["line 2", "00000003.history"]);
    }
}

#[test]
fn a_damaged_first_segment_is_named_and_never_skipped() {
    let case = Case::new();
    case.add(1, [1]);
    let damaged = |range: std::ops::Range<usize>, byte| {
        let mut bytes = case.segments[0].clone();
        bytes[range].fill(byte);
        bytes
    };
    for (bytes, cause) in [
        (damaged(0..1, 0x0D), "page magic D10D"),
        (damaged(0..20_000, 0), "page magic 0000"),
        (damaged(12..13, 0), "bad page address"),
        (damaged(32..33, 1), "bad segment size"),
        (case.segments[1].clone(), "bad page address"),
        (case.segments[0][..30].to_vec(), "no page header"),
    ] {
        case.write(&name(1, 0), &bytes);
        assert_error(&case.read().unwrap_err(), Class::Permanent, &[&name(1, 0), cause]);
    }
}

#[test]
fn a_corrupt_or_overlong_file_is_named_with_a_position() {
    for (program, suffix) in PROGRAMS.into_iter().chain([("cat", "")]) {
        let case = Case::new();
        case.add(1, [0]);
        let file = name(1, 1) + suffix;
        let overlong = [&case.segments[1][..], &[0]].concat();
        case.write(&file, &if suffix.is_empty() { overlong } else { compress(program, &overlong) });
        assert_error(&case.read().unwrap_err(), Class::Permanent, &[&file, "end at 2/0"]);

        if !suffix.is_empty() {
            let mut packed = compress(program, &case.segments[1]);
            packed[20_000..20_100].fill(0xA5);
            case.write(&file, &packed);
            assert_error(&case.read().unwrap_err(), Class::Permanent, &[&file, " at ", "damaged"]);
        }
    }
}

#[test]
fn a_name_that_no_segment_can_have_is_refused() {
    for file in ["000000010000000200001000", "00000001FFFFFFFF00000FFF"] {
        let case = Case::new();
        case.add(1, [0]);
        case.write(file, &case.segments[1]);
        assert_error(&case.read().unwrap_err(), Class::Permanent, &[file, "1 MiB"]);
    }
}

#[test]
fn the_wrong_path_is_a_usage_error_that_says_what_to_give() {
    let case = Case::new();
    let refused = |path: &str, text| {
        let error = WalDir::open(&case.dir.path().join(path)).unwrap_err();
        assert_error(&error, Class::Usage, &[text]);
    };
    case.write("PG_VERSION", b"17\n");
    refused("absent", "does not exist");
    refused("PG_VERSION", "is not a directory");
    refused("", "holds no WAL segments");
    fs::create_dir(case.dir.path().join("pg_wal")).unwrap();
    refused("", "is a data directory");
}
