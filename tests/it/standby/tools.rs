//! Every command works on a standby, and none needs the primary.

use walpump::wal::Major;

use super::*;
use crate::support::{FLUSH, Outcome, each_major, newest, pg_bin};

const SLOTS: &str = "SELECT count(*) FROM pg_replication_slots";

fn check(major: Major, url: &str) -> Outcome {
    let check = Walpump::new("check").args(["--source", url, "--no-module"]);
    check.option("--pg-bin", pg_bin(major)).run()
}

#[test]
fn every_command_works_on_a_standby_and_the_primary_gets_no_connection() {
    each_major(|major| {
        let (primary, standby) = pair(
            major,
            &format!(
                "{T} INSERT INTO t VALUES (1, 'loaded'); CREATE UNLOGGED TABLE scratch (id int);
                 CREATE TABLE keyless AS SELECT generate_series(1, 3) n;
                 CREATE MATERIALIZED VIEW view AS SELECT 1 n;
                 CREATE TABLE kept AS SELECT generate_series(1, 5) n; VACUUM FULL pg_class"
            ),
        );
        let advice = check(major, &url(&standby)).succeeds().says("hot_standby_feedback").stderr;
        standby.sql(advice.lines().find(|it| it.contains("SET hot_standby_feedback")).unwrap());

        // The standby sees no lock on `kept`, and the index's file is older than the backup.
        let mut early = primary.session();
        early.run("BEGIN; CREATE INDEX ON kept (n); INSERT INTO t VALUES (2, 'early')");
        primary.sql("CHECKPOINT");
        standby.wait_for(&primary);
        let follower = loader(&standby);
        let mut running = follower.command().args(["--shadow-rel", "public.kept"]).spawn();
        running.wait_until("it waits", |it| it.stderr().contains("open on the primary"));
        assert!(!running.stderr().contains("hot_standby_feedback"));
        early.run("COMMIT");
        let mut running = running.streaming();
        wait_for_loads(&follower, &mut running);
        primary.sql("DELETE FROM keyless WHERE n = 2; INSERT INTO kept VALUES (6)");
        deliver(&primary, &follower, &mut running, 3);
        standby.wait_for(&primary);
        follower.wait_for_replay(&mut running);
        follower.assert_equal_catalog("app");
        let by_index = "SET enable_seqscan = off; SELECT sum(n) FROM kept WHERE n > 0";
        assert_eq!(follower.shadow_sql("app", by_index), "21");
        tool("verify", &follower).run().succeeds();

        early.run("BEGIN; INSERT INTO t VALUES (4, 'open')");
        primary.sql(FLUSH);
        running.wait_until("status names the open transaction", |_| {
            status(&follower)["held_by"]["detail"].to_string().contains("on the primary")
        });
        let now = status(&follower);
        assert_eq!(now["problems"], serde_json::json!([]));
        assert!(now["standby"]["receiving"] == true && now["standby"]["paused"] == false, "{now}");
        early.run("COMMIT");
        finish(&primary, &follower, running);
        tool("verify", &follower).run().succeeds();

        assert_eq!((primary.sql(SLOTS), standby.sql(SLOTS)), ("0".into(), "1".into()));
        let lost_slot = follower.twin();
        tool("remove", &follower).arg("--yes").run().succeeds();
        assert_eq!(standby.sql(SLOTS), "0");
        tool("remove", &lost_slot).arg("--yes").run().succeeds();

        let logins = |server: &Source| server.log().matches("authorized: user=cdc").count();
        assert!(logins(&standby) > 0 && primary.log().contains("authorized: user=postgres"));
        assert_eq!(logins(&primary), 0);
    });
}

#[test]
fn it_is_the_primarys_wal_level_that_counts() {
    each_major(|major| {
        let primary = server(major).setting("wal_level", "replica").start();
        primary.sql(&format!("{ROLE} {T} INSERT INTO t VALUES (1, 'a')"));
        let standby = server(major).standby_of(&primary).start();
        check(major, &standby.url()).exits_with(3).says("primary, wal_level is replica");
        // This role may not read the control file, so only its backup tells.
        let follower = loader(&standby);
        let first_start = || follower.command().option("--until-lsn", "current").run();
        first_start().exits_with(3).says("primary, wal_level is replica");
        assert_eq!(standby.sql(SLOTS), "0");

        primary.sql("ALTER SYSTEM SET wal_level = logical");
        standby.sql("ALTER SYSTEM SET wal_level = replica");
        standby.restart();
        primary.restart();
        primary.sql(FLUSH);
        standby.wait_for(&primary);
        if major.checkpoint_has_wal_level() {
            first_start().exits_with(1).says("CHECKPOINT;");
            primary.sql("CHECKPOINT");
            standby.wait_for(&primary);
        }
        first_start().succeeds().says("own wal_level is not logical");
        follower.assert_equals_source();
    });
}

#[test]
fn several_hosts_mean_the_primary_unless_a_standby_is_asked_for() {
    let (primary, standby) = pair(newest(), T);
    let [first, second] = [&standby, &primary].map(|it| it.socket_dir().display());
    let hosts = format!("host={first},{second} user=cdc dbname=app");
    for (asked, chosen) in [("", &primary), (" target_session_attrs=standby", &standby)] {
        assert_eq!(chosen.sql(SLOTS), "0");
        let follower = Follower::new(chosen, "null").with_url(format!("{hosts}{asked}"));
        follower.command().args(["--until-lsn", "current", "--no-module"]).run().succeeds();
        assert_eq!(chosen.sql(SLOTS), "1");
    }
}
