//! Rules that would not do what they say are refused before anything is made or sent.

use super::{KEY_VARIABLE, USERS, USERS_RULE, catch_up, with_rules};
use crate::support::{Follower, Source, Walpump, newest, pg_bin};

#[test]
fn run_and_check_refuse_a_faulty_rule_and_name_its_fault() {
    let source = Source::new(newest());
    source.sql(&format!(
        "{USERS} ALTER TABLE users ADD lowered text GENERATED ALWAYS AS (lower(email)) STORED"
    ));
    let follower = Follower::to_file(&source);
    let check = |rules: &str| {
        let check = Walpump::new("check").args(["--source", &source.url(), "--no-module"]);
        with_rules(check.option("--pg-bin", pg_bin(newest())), &follower, rules)
    };
    for (rules, expected) in [
        (
            "[rules.'public.users']\nhash_columns = ['emial']",
            r#"nearest is "email" of public.users"#,
        ),
        ("[rules.'*']\nexclude_columns = ['ssn', 'snn']", r#""snn" in exclude_columns"#),
        ("[rules.'public.user']\nexclude_columns = ['ssn']", "nearest is public.users"),
        ("[rules.'public.users']\nexclude_columns = 'ssn, email'", "List each column"),
        ("[rules.'public.users']\nexclude_columns = ['id']", "column id of public.users"),
        ("[rules.users]\nexclude_columns = ['ssn']", "Write public.users"),
        ("[rules.public.users]\nexclude_columns = ['ssn']", r#"Write [rules."public.users"]"#),
        ("[rule.'public.users']\nexclude_columns = ['ssn']", "[rules"),
        ("[[rules]]\ntable = 'public.users'", "a section for each pattern"),
        ("[[rules.'public.users']]\nexclude_columns = ['ssn']", "single brackets"),
        ("[rules]\nexclude_columns = ['ssn']", "belongs under a table's pattern"),
        ("hash_columns = ['ssn']", "belongs under a table's pattern"),
        ("[rules.'public.users']\nexclude_column = ['ssn']", "unknown key `exclude_column`"),
        ("[rules.'public.users']\nexclude_columns = [1]", "names in quotes"),
        ("[rules.'public.users']\nexclude_columns = 'ssn'\nhash_columns = 'ssn'", "both"),
        ("[rules.'public.users']\nhash_key = 'hunter2'", KEY_VARIABLE),
    ] {
        for refused in [catch_up(&follower, rules).run(), check(rules).run()] {
            assert!(!refused.exits_with(2).says(expected).stderr.contains("hunter2"), "{rules}");
        }
    }
    for mut keyless in
        [catch_up(&follower, USERS_RULE), check(USERS_RULE)].map(|it| it.env(KEY_VARIABLE, ""))
    {
        keyless.run().exits_with(2).says(KEY_VARIABLE);
    }
    assert_eq!(source.sql("SELECT count(*) FROM pg_replication_slots"), "0");

    check(USERS_RULE).run().succeeds().says("column lowered (from email) of public.users");
    let covered = "[rules.'Public.Users']\nexclude_columns = [' SSN ', '\"email\"', 'lowered']";
    let accepted = check(covered).env(KEY_VARIABLE, "").run().succeeds();
    assert!(!accepted.stderr.contains("generated"), "{}", accepted.stderr);
    let early = "[rules.'public.later']\nexclude_columns = ['ssn']";
    check(early).args(["--database", "later"]).run().succeeds().says("matches no table");
}
