//! `walpump run --config`, and where a password may come from but never go.

use std::fs;

use super::SLOTS;
use crate::support::{Scratch, Source, Walpump, newest, pg_bin};

#[test]
fn a_file_as_notepad_saves_it_sets_everything_and_flags_win() {
    let source = Source::new(newest());
    source.sql("CREATE TABLE a AS SELECT 1 id; CREATE TABLE b AS SELECT 2 id");
    let dir = Scratch::new();
    let text = format!(
        "\u{feff}source = 'host=/nonexistent'\nstate = 'state'\nsink = 'out.jsonl'\nreport = 'report.json'\n\
         pg_bin = {:?}\nuntil_lsn = 'Current'\ninitial_load = 'COPY'\nno_module = true\n\
         tables = ['public.a']\ndatabase = 'app'\nmetrics = 0\n[stream]\nskip_attribution = true\n",
        pg_bin(newest())
    );
    fs::write(dir.join("walpump.toml"), text.replace('\n', "\r\n")).unwrap();
    let run = Walpump::new("run").option("--config", dir.join("walpump.toml"));
    let mut run = run.env("WALPUMP_SOURCE", source.url()).option("--table", "public.b");
    run.run().succeeds().says("http://127.0.0.1:").says("max_slot_wal_keep_size");
    let lines = fs::read_to_string(dir.join("out.jsonl")).unwrap();
    assert!(lines.contains(r#"{"id":2}"#) && !lines.contains(r#"{"id":1}"#), "{lines}");
    assert!(fs::read_to_string(dir.join("report.json")).unwrap().contains("\"skips\""));
    assert!(dir.join("state/shadow").is_dir() && !dir.join("state/module").exists());
}

#[test]
fn a_faulty_file_names_its_fault_and_never_its_password() {
    let dir = Scratch::new();
    for (text, expected) in [
        ("sorce = 'postgres://u:hunter2@/d'", "Did you mean `source`"),
        ("exclude-table = 'a.b'", "Did you mean `exclude_table`"),
        ("skip_attribution = true", "belongs under [stream]"),
        ("[stream]\nsink = 'null'", "`sink` belongs at the top"),
        ("[stream]\nskip_atribution = true", "`skip_attribution`, under [stream]"),
        ("password = 'hunter2'", "PGPASSWORD"),
        ("\nsource = postgres://u:hunter2@/d", "line 2"),
        ("# é\nsink = 'é' x", "line 2, column 12"),
        ("source = ['password=hunter2']", "`source`: write one string"),
        ("until_lsn = 'postgres://u:hunter2@/d'", "`until_lsn`: expected LSN|current"),
        ("initial_load = 'all'", "expected copy|none"),
        ("table = 'orders'", "public.orders"),
        ("no_module = 'yes'", "true or false"),
        ("state = '~/state'", "Write the whole path"),
        ("[clickhouse.tables.public.t]\nname = 'n'", "Write that in quotes"),
        ("source = ''\nstate = 's'\nsink = 'NULL'", "meant to be null"),
        ("source = ''\nstate = 's'\nsink = 'localhost:8123'", "starts with http://"),
        ("source = ''\nstate = 's'\nsink = 'u:hunter2@localhost/app'", "starts with http://"),
        ("source = ''\nstate = 's'\nsink = 'http://u:hunter2@localhost/a/b'", "has a path"),
        ("source = 'host=/nonexistent password=hunter2'", "no `state`"),
    ] {
        fs::write(dir.join("c.toml"), text).unwrap();
        let refused = Walpump::new("run").option("--config", dir.join("c.toml")).run();
        assert!(!refused.exits_with(2).says(expected).stderr.contains("hunter2"), "{text}");
    }
    fs::write(dir.join("c.toml"), b"\xff\xfes\0").unwrap();
    Walpump::new("run").option("--config", dir.join("c.toml")).run().exits_with(2).says("Save it");
}

#[test]
fn a_file_that_cannot_be_written_is_found_before_a_slot_is_made() {
    let (source, dir) = (Source::new(newest()), Scratch::new());
    let run = || {
        let run = Walpump::new("run").args(["--source", &source.url(), "--until-lsn", "current"]);
        run.option("--state", dir.join("state")).option("--pg-bin", pg_bin(newest()))
    };
    for flag in ["--sink", "--report", "--chart"] {
        for file in [dir.join("missing/file"), dir.to_path_buf()] {
            run().option(flag, file).run().exits_with(1).says(&format!("Give {flag} a file"));
        }
    }
    assert_eq!(source.sql(SLOTS), "0");
    let in_state = run().option("--sink", dir.join("state/changes")).arg("--no-module");
    in_state.option("--report", dir.join("state/report")).run().succeeds();
}

#[test]
fn neither_help_nor_a_usage_error_shows_a_password() {
    let url = "postgres://u:hunter2@/d";
    for command in ["run", "check", "status", "remove"] {
        let help = Walpump::new(command).arg("--help").env("WALPUMP_SOURCE", url);
        assert!(!help.env("WALPUMP_SINK", url).run().succeeds().stdout.contains("hunter2"));
        for stray in [url, "password=hunter2", "password='hunter2'"] {
            let refused = Walpump::new(command).args(["--source", "user=u", stray]).run();
            assert!(!refused.exits_with(2).stderr.contains("hunter2"));
        }
    }
}
