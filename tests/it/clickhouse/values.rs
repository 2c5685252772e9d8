//! Values are the same whether loaded, streamed or given to old rows, whether they fit or not.

use super::oracle::assert_equal;
use super::{columns, follow, until_current};
use crate::support::{ClickHouse, Source, newest};
use crate::verify_clickhouse::verify;

/// A source type, the type that it gets, and values that fit, with `|` between them.
#[rustfmt::skip]
const FITTING: &[(&str, &str, &str)] = &[
    ("bool", "Bool", "t|f"),
    ("int2", "Int16", "-32768|32767"),
    ("int4", "Int32", "-2147483648|2147483647"),
    ("int8", "Int64", "-9223372036854775808|9223372036854775807"),
    ("oid", "UInt32", "4294967295|0"),
    ("float4", "Float32", "0.1|-0|NaN|Infinity|-Infinity|1e-45|3.4028235e38|9e9"),
    ("float8", "Float64", "1e23|-0|NaN|-Infinity|5e-324|1.7976931348623157e308|0.3"),
    ("numeric(9,9)", "Decimal(9, 9)", "-0.999999999|0|0.000000001"),
    ("numeric(18,2)", "Decimal(18, 2)", "-9999999999999999.99|0.1"),
    ("numeric(19,0)", "Decimal(19, 0)", "-9999999999999999999|9999999999999999999"),
    ("numeric(38,10)", "Decimal(38, 10)", "-9999999999999999999999999999.9999999999|1"),
    ("numeric(76,6)", "Decimal(76, 6)", "-9.999999999999999999999e69|1e-6|9e69"),
    ("numeric(78,0)", "Decimal(76, 0)", "9e75"),
    ("numeric(5,-3)", "Decimal(8, 0)", "12000"),
    ("numeric(2,4)", "Decimal(4, 4)", "-0.0099"),
    ("numeric", "Decimal(76, 20)", "1.1|0|100|-1e55|0.33333333333333333333"),
    ("money", "Decimal(38, 2)", "-92233720368547758.08|0|1000"),
    ("amount", "Decimal(12, 2)", "10.25|9.5"),
    ("date", "Date32", "1900-01-01|2299-12-31|1969-12-31|2000-02-29"),
    ("timestamp", "DateTime64(6, 'UTC')", "0001-01-01|9999-12-31 23:59:59.999999|1969-12-31 23:59:59.5"),
    ("timestamptz", "DateTime64(6, 'UTC')", "2020-06-01 12:00:00.000001+05:30|1900-01-01 00:00+00"),
    ("uuid", "UUID", "00112233-4455-6677-8899-aabbccddeeff"),
    ("text", "String", "é'\\\"\n||NULL"),
    ("char(4)", "String", "a"),
    ("bytea", "String", "\\x00ff"),
    ("jsonb", "String", "{\"a.b\": 1.10}|[]|null"),
    ("interval", "Decimal(38, 6)", "-1 day -0.5 s|0|400 days 23:59:59.999999"),
    ("time", "Decimal(18, 6)", "24:00|00:00:00.000001"),
    ("int4range", "String", "[1,5)|empty"),
    ("mood", "LowCardinality(Nullable(String))", "ok"),
    ("pair", "String", "(1,\"a b\")|(,)"),
    ("positive", "Int32", "7"),
    ("box[]", "String", "{(1,1),(0,0);(2,2),(1,1)}"),
    ("int8[]", "Array(Nullable(Int64))", "{-1,NULL,9223372036854775807}|{}|{NULL}"),
    ("text[]", "Array(Nullable(String))", r#"{"",NULL,"NULL","a,b","\"\\","{"}|{}"#),
    ("bool[]", "Array(Nullable(Bool))", "{t,NULL,f}"),
    ("float8[]", "Array(Nullable(Float64))", "{NaN,0.1,-Infinity,1e23}"),
    ("numeric(6,2)[]", "Array(Nullable(Decimal(6, 2)))", "{-1.5,NULL}"),
    ("amount[]", "Array(Nullable(Decimal(12, 2)))", "{1.5}"),
    ("interval[]", "Array(Nullable(Decimal(38, 6)))", "{1 day,NULL}"),
    ("date[]", "Array(Nullable(Date32))", "{1900-01-01,NULL}"),
    ("timestamptz[]", "Array(Nullable(DateTime64(6, 'UTC')))", "{\"1950-01-01 01:02:03.04+00\"}"),
    ("uuid[]", "Array(Nullable(UUID))", "{00112233-4455-6677-8899-aabbccddeeff}"),
    ("mood[]", "Array(Nullable(String))", "{ok}"),
];

/// A source type, a value that fits, one that does not, and the text of what is stored for it.
#[rustfmt::skip]
const MISFITS: &[(&str, &str, &str, &str)] = &[
    ("numeric(10,2)", "'1.50'", "'NaN'", "NULL"),
    ("numeric", "1", "'-Infinity'", "NULL"),
    ("numeric", "1", "1e56", "NULL"),
    ("numeric", "1", "-0.123456789012345678905", "-0.12345678901234567891"),
    ("numeric", "1", "2.50", "2.5"),
    ("interval", "'1 s'", "'1 year 1 mon -1 hour'", "34146000"),
    ("interval", "'1 s'", "'25 hours'", "90000"),
    ("date", "'2020-01-01'", "'1899-12-31'", "1900-01-01"),
    ("date", "'2020-01-01'", "'2020-01-01 BC'", "1900-01-01"),
    ("date", "'2299-12-31'", "'infinity'", "2299-12-31"),
    ("timestamp", "'2020-01-01 00:00:00.5'", "'10000-01-01'", "9999-12-31 23:59:59.999999"),
    ("timestamptz", "'0001-01-01 00:00+00'", "'-infinity'", "0001-01-01 00:00:00.000000"),
    ("int[]", "'{1,2,3,4}'", "'{{1,2},{3,4}}'", "[1,2,3,4]"),
    ("text[]", "'{}'", "'[0:1][2:2]={{\"}\"},{NULL}}'", "['}',NULL]"),
    ("text[]", "'{a}'", "NULL", "[]"),
    ("date[]", "'{2020-01-01}'", "'{infinity}'", "['2299-12-31']"),
    ("numeric[]", "'{1}'", "'{NaN,1}'", "[NULL,1]"),
];

#[test]
fn each_type_keeps_its_edge_values_in_its_native_type() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    type Part<'a> = &'a dyn Fn(usize, &str, &str, Vec<&str>) -> String;
    let each = |part: Part<'_>| {
        let parts = FITTING.iter().enumerate();
        let parts =
            parts.map(|(n, (from, to, values))| part(n, from, to, values.split('|').collect()));
        parts.collect::<Vec<_>>().join(", ")
    };
    let insert = |first: usize| -> String {
        let row = |id| each(&|_, _, _, values| format!("$${}$$", values[id % values.len()]));
        (first..first + 8).map(|id| format!("INSERT INTO t VALUES ({id}, {});", row(id))).collect()
    };
    source.sql(&format!(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (a int, b text); CREATE DOMAIN positive AS int;
         CREATE DOMAIN cents AS numeric(12, 2); CREATE DOMAIN amount AS cents;
         CREATE TABLE t (id int PRIMARY KEY, {}); {}
         CREATE TABLE old (id int PRIMARY KEY); INSERT INTO old VALUES (1);",
        each(&|n, from, _, _| format!("c{n} {from}")),
        insert(0)
    ));
    let follower = follow(&source, &server);
    follower.catch_up();
    let nulls = each(&|n, from, _, _| match from.ends_with("[]") {
        true => format!("c{n} = c{n}"),
        false => format!("c{n} = NULL"),
    });
    source.sql(&format!(
        "{} UPDATE t SET {nulls} WHERE id = 8; INSERT INTO t SELECT (jsonb_populate_record(t, '{{\"id\": 99}}')).* FROM t WHERE id = 0;
         ALTER TABLE old {}",
        insert(8),
        each(&|n, from, _, values| format!("ADD c{n} {from} DEFAULT $${}$$", values[0]))
    ));
    follower.catch_up();
    assert_equal(&source, &server);
    let expected = each(&|n, _, to, _| match to.starts_with('A') || to.starts_with('L') {
        true => format!("c{n} {to}"),
        false => format!("c{n} Nullable({to})"),
    });
    for table in ["t", "old"] {
        assert_eq!(columns(&server, table), format!("id Int32, {expected}"));
        assert_eq!(
            server.sql(&format!("SELECT _exact FROM sink.{table} WHERE notEmpty(_exact)")),
            ""
        );
    }
}

#[test]
fn a_value_that_does_not_fit_keeps_its_columns_type_and_its_text_wherever_it_turns_up() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    let each = |part: &dyn Fn(usize, &str, &str, &str) -> String| {
        let parts = MISFITS.iter().enumerate().map(|(n, it)| part(n, it.0, it.1, it.2));
        parts.collect::<Vec<_>>().join(", ")
    };
    let constraint = |misfit: &str| if misfit == "NULL" { "" } else { "NOT NULL" };
    let definitions =
        each(&|n, type_name, _, misfit| format!("c{n} {type_name} {}", constraint(misfit)));
    let (fits, misfits) =
        (each(&|_, _, fit, _| fit.into()), each(&|_, _, _, misfit| misfit.into()));
    source.sql(&format!(
        "CREATE TABLE streamed (id int PRIMARY KEY, {definitions}); INSERT INTO streamed VALUES (1, {fits});
         CREATE TABLE loaded AS TABLE streamed WITH NO DATA; INSERT INTO loaded VALUES (1, {fits}), (2, {misfits});
         CREATE TABLE parted (LIKE streamed INCLUDING ALL) PARTITION BY LIST (id);
         CREATE TABLE p1 PARTITION OF parted FOR VALUES IN (1); CREATE TABLE p2 PARTITION OF parted DEFAULT;
         CREATE TABLE parted_load (LIKE parted INCLUDING ALL) PARTITION BY LIST (id);
         CREATE TABLE l1 PARTITION OF parted_load FOR VALUES IN (1); CREATE TABLE l2 PARTITION OF parted_load FOR VALUES IN (2);
         CREATE TABLE l3 PARTITION OF parted_load DEFAULT;
         INSERT INTO parted_load VALUES (1, {fits}), (2, {misfits}), (3, {fits});
         CREATE TABLE old AS SELECT 2 AS id; CREATE TABLE rewritten AS TABLE old"
    ));
    let follower = follow(&source, &server);
    follower.catch_up();
    let before = columns(&server, "streamed");
    server.sql(
        "CREATE MATERIALIZED VIEW default.per_tag ENGINE = Memory AS SELECT arrayJoin(c14) AS tag FROM sink.streamed",
    );
    let added = each(&|n, type_name, _, misfit| {
        format!("ADD c{n} {type_name} {} DEFAULT {misfit}", constraint(misfit))
    });
    source.sql(&format!(
        "INSERT INTO streamed VALUES (2, {misfits}), (3, {fits});
         INSERT INTO parted VALUES (1, {fits}), (2, {misfits}), (3, {fits});
         ALTER TABLE old {added}; ALTER TABLE rewritten {added}, ADD s serial"
    ));
    let log = follower.catch_up().says("NaN in column c0 of public.streamed does not fit").stderr;
    assert!(!log.contains("column c4 of"), "2.50 is only spelled otherwise:\n{log}");
    assert_equal(&source, &server);
    verify(&follower).run().succeeds();

    let stored = each(&|n, _, _, _| format!("ifNull(toString(c{n}), 'NULL')"));
    let nearest = MISFITS.iter().map(|it| it.3).collect::<Vec<_>>().join("\t");
    for table in ["loaded", "streamed", "parted", "parted_load", "old", "rewritten"] {
        let query = format!("SELECT {stored} FROM sink.{table} FINAL WHERE id = 2 FORMAT TSVRaw");
        assert_eq!(server.sql(&query), nearest, "{table}");
    }
    let nullable = [("c0", "Decimal(10, 2)"), ("c1", "Decimal(76, 20)"), ("c2", "Decimal(76, 20)")];
    let after = nullable.iter().fold(before, |types, (name, type_name)| {
        types.replace(&format!("{name} {type_name}"), &format!("{name} Nullable({type_name})"))
    });
    assert_eq!(columns(&server, "streamed"), after);
    assert_eq!(server.sql("SELECT tag FROM default.per_tag"), "a");

    source.sql(
        "ALTER TABLE streamed DROP c0; ALTER TABLE streamed RENAME c1 TO c0;
         BEGIN; ALTER TABLE streamed RENAME c7 TO x; ALTER TABLE streamed RENAME c9 TO c7;
         ALTER TABLE streamed RENAME x TO c9; ALTER TABLE streamed ADD c1 int; COMMIT;
         ALTER TABLE parted RENAME c14 TO tags; ALTER TABLE parted ADD c14 int[]",
    );
    // It dies between an edit of `_exact` and the change of the column.
    until_current(&follower).env("WALPUMP_FAILPOINT", "exact edited:2").run();
    follower.catch_up();
    assert_equal(&source, &server);

    server.sql("ALTER TABLE sink.streamed UPDATE c3 = 5 WHERE id = 2 SETTINGS mutations_sync = 1");
    verify(&follower).run().exits_with(3);
}
