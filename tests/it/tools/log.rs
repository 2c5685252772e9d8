//! What `run` and `drain` write to stderr.

use std::process::Command;

use serde_json::Value;

use crate::support::{Scratch, Source, Walpump, newest, pg_bin};

const WAL: &str = "fixtures/pg17";

fn events(stderr: &str) -> Vec<Value> {
    stderr.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[test]
fn the_error_that_ends_a_run_is_an_event_in_the_format_asked_for() {
    let dir = Scratch::new();
    let run = |config: &str, flags: &[&str]| {
        std::fs::write(dir.join("config"), config).unwrap();
        let mut run = Walpump::new("run").option("--config", dir.join("config")).args(flags);
        let failed = run.run().exits_with(2);
        assert_eq!(failed.stdout, "");
        failed.stderr
    };
    let text = run("", &[]);
    let (timestamp, rest) = text.split_once(' ').unwrap();
    humantime::parse_rfc3339(timestamp).unwrap();
    assert!(rest.starts_with("ERROR walpump: error: the configuration file has no"), "{text}");

    for (config, flags, cause) in [
        ("log_format = 'json'\nlog_level = 'error'", &[][..], "has no `source`"),
        ("log_level = 'loud'", &["--log-format=json"], "expected error, warn"),
    ] {
        let [event] = &events(&run(config, flags))[..] else { panic!("not one event") };
        assert_eq!(event["level"], "ERROR");
        assert!(event["message"].as_str().unwrap().contains(cause), "{event}");
    }
}

#[test]
fn a_service_logs_from_its_level_up_and_gets_the_table_only_by_asking() {
    let (source, dir) = (Source::new(newest()), Scratch::new());
    source.sql("CREATE TABLE t (id int PRIMARY KEY)");
    let run = |flags: &[&str]| {
        let run = Walpump::new("run").args(["--source", &source.url(), "--until-lsn", "current"]);
        let run = run.option("--state", dir.join("state")).option("--pg-bin", pg_bin(newest()));
        run.args(flags).run().succeeds().stderr
    };
    let first = run(&[]);
    assert!(first.contains("INFO  walpump: load done") && !first.contains("ns/record"), "{first}");
    Walpump::new("reload").arg("public.t").option("--state", dir.join("state")).run().succeeds();
    let second = run(&["--log-level=warn", "--skip-attribution"]);
    assert!(!second.contains("INFO") && second.contains("ns/record"), "{second}");
}

#[test]
fn other_commands_print_no_timestamp() {
    let dir = Scratch::new();
    let stderr = Walpump::new("status").option("--state", &*dir).run().stderr;
    assert!(stderr.starts_with("walpump: error: "), "{stderr}");
}

#[test]
fn a_drain_prints_its_table_but_not_among_json() {
    Walpump::new("drain").arg(WAL).run().succeeds().says("ns/record");
    let stderr = Walpump::new("drain").args([WAL, "--log-format=json"]).run().succeeds().stderr;
    assert!(events(&stderr).iter().all(|event| event["level"] == "INFO"), "{stderr}");
}

#[test]
fn a_closed_stderr_changes_no_exit_status() {
    for (sink, status) in [("null", 0), ("rows.jsonl", 2)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut drain = Command::new(env!("CARGO_BIN_EXE_walpump"));
        drain.args(["drain", WAL, "--sink", sink]).stderr(writer);
        assert_eq!(drain.status().unwrap().code(), Some(status));
    }
}
