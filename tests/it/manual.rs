//! The manual's commands run, and print what it says.

use std::fs;
use std::process::Command;

use crate::support::{ClickHouse, Scratch, Walpump, newest, run_as_user, stdout_of};

/// The contents of a page's code blocks in one language.
fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
fn the_readme_shows_what_its_first_command_prints() {
    let page = include_str!("../../README.md");
    let command = blocks(page, "sh")[0].lines().next().unwrap();
    let arguments = command.strip_prefix("cargo run --release -- drain ").unwrap();
    let printed = Walpump::new("drain").args(arguments.split(' ')).run().succeeds().stdout;
    let shown: Vec<_> = blocks(page, "json")[0].lines().collect();
    assert!(!shown.is_empty());
    for line in shown {
        assert!(printed.lines().any(|it| it == line), "{line}\nis not in\n{printed}");
    }
}

#[test]
fn getting_started_works_as_typed() {
    let (_, after_build) = include_str!("../../docs/getting-started.md")
        .split_once("## Make a source")
        .expect("the section after the build");
    let server = ClickHouse::new();
    let steps = blocks(after_build, "sh").concat();
    let steps = steps.replace("localhost:8123", &format!("127.0.0.1:{}", server.port()));
    let stop_source = "trap 'pg_ctl -D source stop -m immediate || true' EXIT";
    let printed = run_as_user(newest(), &format!("{stop_source}\n{steps}"));
    for expected in [r#""op":"load""#, r#""product":"milk""#, "1\ttea\t3.5", "2\tmilk\t1.2"] {
        assert!(printed.contains(expected), "{expected}\nis not in\n{printed}");
    }
    assert_eq!(printed.matches("public.orders: equal, 2 rows").count(), 2, "{printed}");
}

#[test]
fn bash_completes_flags_and_each_command_has_a_page() {
    let script = Walpump::new("completions").arg("bash").run().succeeds().stdout;
    let dir = Scratch::new();
    fs::write(dir.join("script"), script).unwrap();
    let typed = "source ./script; COMP_WORDS=(walpump run --unt); COMP_CWORD=2
        _walpump walpump --unt run; echo ${COMPREPLY[@]}";
    let offered = stdout_of(Command::new("bash").args(["-c", typed]).current_dir(&*dir));
    assert_eq!(offered, "--until-lsn");

    let secret = "postgres://cdc:hunter2@db/app";
    Walpump::new("man").arg(dir.join("man1")).env("WALPUMP_SOURCE", secret).run().succeeds();
    let page = fs::read_to_string(dir.join("man1/walpump-run.1")).unwrap();
    assert!(page.contains(r"until\-lsn") && !page.contains("hunter2"), "{page}");
}

#[test]
fn the_help_of_each_command_has_examples_whose_flags_it_has() {
    let overview = Walpump::new("--help").run().succeeds().stdout;
    let listed = overview.split_once("Commands:\n").unwrap().1.split("\n\n").next().unwrap();
    let commands: Vec<_> = listed.lines().filter_map(|it| it.get(2..)?.split(' ').next()).collect();
    assert!(commands.contains(&"run"), "{overview}");
    for command in commands.into_iter().filter(|name| !["", "help"].contains(name)) {
        let help = Walpump::new(command).arg("--help").run().succeeds().stdout;
        let (options, examples) = help.split_once("\nExample").expect(command);
        assert!(examples.contains(&format!("walpump {command} ")), "{help}");
        for flag in examples.split_whitespace().filter(|word| word.starts_with("--")) {
            assert!(options.contains(flag), "{flag} in {help}");
        }
    }
}
