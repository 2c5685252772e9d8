//! `money` has as many decimals as the source's locale gives it.

use super::{loader, wait_for};
use crate::support::{Follower, Source, Walpump, newest};

/// The last `count` rows, without their keys.
fn last_rows(follower: &Follower, count: usize) -> Vec<String> {
    let rows = follower.changes().of("fare").only(|line| !line["new"].is_null()).lines;
    let values = ["price", "fares", "span", "spans", "line"];
    let row = |at: usize| values.map(|name| rows[at]["new"][name].as_str().unwrap()).join(" ");
    (rows.len() - count..rows.len()).map(row).collect()
}

#[test]
fn amounts_have_the_locales_decimals_when_loaded_streamed_and_after_it_changes() {
    let source = Source::builder(newest()).setting("lc_monetary", "ja_JP.UTF-8").start();
    let insert = |id: u32| {
        source.sql(&format!(
            r#"SET lc_monetary = 'C'; INSERT INTO fare VALUES ({id}, '15.00',
               '[0:0][1:3]={{{{9.80,NULL,-12345.67}}}}', '[0.05,15.00)', '{{[0.01,10.00),[20.00,)}}',
               ROW('$1.00, "or" \ less', NULL, '{{15.00}}'))"#
        ));
    };
    source.sql(
        "CREATE TYPE span AS RANGE (subtype = money, multirange_type_name = spans);
         CREATE TYPE line AS (note text, gone int, nothing money, amounts money[]);
         ALTER TYPE line DROP ATTRIBUTE gone;
         CREATE TABLE fare (id int PRIMARY KEY, price money, fares money[], span span, spans spans,
                            line public.line);
         CREATE TABLE other AS SELECT 1 AS id;
         CREATE ROLE cdc LOGIN SUPERUSER; ALTER ROLE cdc SET lc_monetary = 'C'",
    );
    insert(1);
    assert_eq!(source.sql("SELECT price::numeric FROM fare"), "1500");
    let follower = loader(&source).with_url(source.url().replace("postgres@", "cdc@"));
    follower.catch_up();
    insert(2);
    follower.catch_up();
    let in_yen = r#"$1,500 [0:0][1:3]={{$980,NULL,"-$1,234,567"}} [$5,"$1,500") {[$1,"$1,000"),["$2,000",)} ("$1.00, ""or"" \\ less",,"{""$1,500""}")"#;
    let fares = |count| last_rows(&follower, count);
    assert_eq!(fares(2), [in_yen; 2]);
    Walpump::new("verify").option("--state", follower.state()).run().succeeds();

    let mut running = follower.spawn();
    source.sql("ALTER DATABASE app SET lc_monetary = 'ar_KW.UTF-8'");
    assert_eq!(source.sql("SELECT DISTINCT price::numeric FROM fare"), "1.500");
    wait_for(&follower, &mut running, r#""price":"$1.500""#, 2);
    running.terminate().succeeds().says("loaded again");
    insert(3);
    follower.catch_up();
    let in_dinars = r#"$1.500 [0:0][1:3]={{$0.980,NULL,"-$1,234.567"}} [$0.005,$1.500) {[$0.001,$1.000),[$2.000,)} ("$1.00, ""or"" \\ less",,{$1.500})"#;
    assert_eq!(fares(3), [in_dinars; 3]);
    assert_eq!(follower.changes().of("other").row_summaries(), ["truncate other", "load other 1"]);
}
