//! Reads a directory with `pg_waldump`, and with `walpump drain`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use walpump::wal::{Lsn, Major};

use crate::support::{Outcome, Scratch, Walpump, files_in, pg_tool};

#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    pub rmgr: String,
    pub length: u32,
    pub xid: u32,
    pub lsn: Lsn,
    pub previous: Lsn,
    pub description: String,
}

/// The text between `before` and the next `after`.
pub fn between<'a>(text: &'a str, before: &str, after: char) -> Option<&'a str> {
    Some(text.split_once(before)?.1.split(after).next()?.trim())
}

impl Line {
    fn parse(text: &str) -> Option<Self> {
        Some(Self {
            rmgr: between(text, "rmgr: ", ' ')?.into(),
            length: between(text, "tot):", ',')?.split_once('/')?.1.trim().parse().unwrap(),
            xid: between(text, "tx:", ',')?.parse().unwrap(),
            lsn: between(text, "lsn:", ',')?.parse().unwrap(),
            previous: between(text, "prev ", ',')?.parse().unwrap(),
            description: text.split_once("desc: ")?.1.into(),
        })
    }

    /// Each block reference's id, file and block number.
    pub fn blocks(&self) -> Vec<(u8, String, u32)> {
        let block = |text: &str| {
            let id = text.split_once(':')?.0.parse().ok()?;
            let number = between(text, " blk ", ' ')?.trim_end_matches(',').parse().ok()?;
            Some((id, between(text, "rel ", ' ')?.into(), number))
        };
        self.description.split("blkref #").skip(1).map(|text| block(text).unwrap()).collect()
    }
}

pub fn waldump(major: Major, dir: &Path) -> Command {
    let (files, mut command) = (files_in(dir), pg_tool(major, "pg_waldump"));
    command.args([&files[0], &files[files.len() - 1]]);
    command
}

/// The records up to the end of WAL, or to the first that `pg_waldump` refuses.
pub fn lines(major: Major, dir: &Path) -> Vec<Line> {
    let output = waldump(major, dir).output().unwrap();
    String::from_utf8_lossy(&output.stdout).lines().filter_map(Line::parse).collect()
}

/// What the filter must not change of any record.
pub fn frames(lines: &[Line]) -> Vec<(Lsn, Lsn, u32, u32)> {
    lines.iter().map(|line| (line.lsn, line.previous, line.length, line.xid)).collect()
}

pub struct Drained {
    pub outcome: Outcome,
    pub out: Scratch,
    pub report: Value,
}

pub fn drain(dir: &Path) -> Drained {
    let (out, scratch) = (Scratch::new(), Scratch::new());
    let report = scratch.join("report.json");
    let walpump = Walpump::new("drain").arg(dir).option("--out", out.path());
    let outcome = walpump.option("--report", &report).run();
    let report = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
    Drained { outcome, out, report }
}

impl Drained {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        Self { outcome: self.outcome.succeeds(), ..self }
    }

    pub fn records(&self) -> usize {
        self.report["records"].as_u64().unwrap() as usize
    }

    #[track_caller]
    pub fn assert_report_is_complete(&self) {
        let keys = "records bytes seconds to_shadow to_decoder header_only rows holds";
        for key in keys.split(' ').chain(["pump_ns_per_record"]) {
            assert!(self.report[key].is_number(), "no {key} in {}", self.report);
        }
        for rmgr in self.report["rmgrs"].as_object().unwrap().values() {
            for key in ["records", "bytes", "p50_ns", "p99_ns", "max_ns"] {
                assert!(rmgr[key].is_u64(), "no {key} in {rmgr}");
            }
        }
    }
}

pub fn holds(dir: &Path, text: &str) -> bool {
    let holds = |file| memchr::memmem::find(&fs::read(file).unwrap(), text.as_bytes()).is_some();
    files_in(dir).into_iter().any(holds)
}
