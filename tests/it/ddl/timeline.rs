//! `walpump timeline`.

use super::{FLUSH, T, source, timeline};
use crate::support::{Follower, Walpump, newest};

const HISTORY: &str = "
CREATE SCHEMA s; CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE s.orders (id int); CREATE TABLE orders ();
BEGIN;
ALTER TABLE t ADD m mood; INSERT INTO t VALUES (1);
SAVEPOINT s; ALTER TABLE t DROP v; INSERT INTO t VALUES (2); ROLLBACK TO s;
ALTER TABLE t RENAME v TO w;
COMMIT;
ALTER TYPE mood RENAME VALUE 'ok' TO 'fine';
ALTER TABLE t ALTER w TYPE varchar, DROP CONSTRAINT t_pkey;
ALTER TABLE t SET SCHEMA s; ALTER SCHEMA s RENAME TO z; ALTER TABLE z.t RENAME TO \"Items\";
VACUUM FULL z.\"Items\";";

#[test]
fn the_timeline_tells_what_changed_under_any_name_while_walpump_runs() {
    let source = source(newest());
    source.sql(T);
    let follower = Follower::to_file(&source);
    let mut running = follower.spawn();
    source.sql(HISTORY);
    let mut open = source.session();
    let xid = open.run(
        "BEGIN; ALTER TABLE z.\"Items\" ADD n int; INSERT INTO z.\"Items\" VALUES (3);
         SELECT pg_current_xact_id()",
    );
    source.sql(FLUSH);
    follower.wait_for_replay(&mut running);

    let table_of = |name| {
        let shown = timeline(&follower, name).succeeds().stdout;
        shown.split_once("\n\n").unwrap().0.to_owned()
    };
    let shown = table_of("z.Items");
    let rows: Vec<Vec<_>> =
        shown.lines().skip(2).map(|it| it.split_whitespace().collect()).collect();
    let file = source.sql("SELECT relfilenode FROM pg_class WHERE relname = 'Items'");
    let database = source.sql("SELECT oid FROM pg_database WHERE datname = 'app'");
    let expected = [
        "committed found as public.t (id integer, v text), key (id)",
        "inside column m added as public.mood",
        "aborted column v dropped",
        "committed column renamed from v to w; column m added as public.mood",
        "committed label of mood renamed from ok to fine",
        "committed key from (id) to none; replica identity from key to nothing; \
         column w retyped from text to character varying",
        "committed moved to schema s",
        "committed schema renamed from s to z",
        "committed renamed from t to Items",
        &format!("committed new file 1663/{database}/{file}"),
        "open column n added as integer",
    ];
    assert_eq!(rows.iter().map(|row| row[3..].join(" ")).collect::<Vec<_>>(), expected);
    assert_eq!(rows[10][1..3], ["-", &xid]);
    let committed: Vec<_> = rows.iter().filter(|row| row[3] == "committed").collect();
    assert!(committed.windows(2).all(|pair| pair[0][1] == pair[1][0]), "{shown}");

    for name in ["t", " PUBLIC.T ", "s.t", "\"Items\"", "\"z\".\"Items\""] {
        assert_eq!(table_of(name), shown, "{name}");
    }
    timeline(&follower, "orders").exits_with(2).says("public.orders in app, or z.orders");
    timeline(&follower, "z.ordres").exits_with(2).says("Near names: public.orders");
    timeline(&follower, "a.b.c").exits_with(2).says("is not a table's name");
    let mut elsewhere = Walpump::new("timeline").args(["t", "--database", "shop", "--state"]);
    elsewhere = elsewhere.arg(follower.state());
    elsewhere.run().exits_with(2).says("Choose from: app");
}
