//! Values are the same whether loaded, streamed or given to old rows, and widen what they do not fit.

use super::oracle::assert_equal;
use super::{columns, follow};
use crate::support::{ClickHouse, Source, newest};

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
    ("numeric(77,0)", "String", "9e76"),
    ("numeric(5,-3)", "String", "12000"),
    ("numeric", "String", "1.10|NaN|-Infinity|1e300"),
    ("date", "Date32", "1900-01-01|2299-12-31|1969-12-31|2000-02-29"),
    ("timestamp", "DateTime64(6, 'UTC')", "1900-01-01|2299-12-31 23:59:59.999999|1969-12-31 23:59:59.5"),
    ("timestamptz", "DateTime64(6, 'UTC')", "2020-06-01 12:00:00.000001+05:30|1900-01-01 00:00+00"),
    ("uuid", "UUID", "00112233-4455-6677-8899-aabbccddeeff"),
    ("text", "String", "é'\\\"\n||NULL"),
    ("char(4)", "String", "a"),
    ("bytea", "String", "\\x00ff"),
    ("jsonb", "String", "{\"a.b\": 1.10}|[]|null"),
    ("interval", "String", "-1 mon +1 day"),
    ("time", "String", "24:00"),
    ("int4range", "String", "[1,5)|empty"),
    ("mood", "String", "ok"),
    ("pair", "String", "(1,\"a b\")|(,)"),
    ("positive", "Int32", "7"),
    ("box[]", "String", "{(1,1),(0,0);(2,2),(1,1)}"),
    ("int8[]", "Array(Nullable(Int64))", "{-1,NULL,9223372036854775807}|{}|{NULL}"),
    ("text[]", "Array(Nullable(String))", r#"{"",NULL,"NULL","a,b","\"\\","{"}|{}"#),
    ("bool[]", "Array(Nullable(Bool))", "{t,NULL,f}"),
    ("float8[]", "Array(Nullable(Float64))", "{NaN,0.1,-Infinity,1e23}"),
    ("numeric(6,2)[]", "Array(Nullable(Decimal(6, 2)))", "{-1.5,NULL}"),
    ("date[]", "Array(Nullable(Date32))", "{1900-01-01,NULL}"),
    ("timestamptz[]", "Array(Nullable(DateTime64(6, 'UTC')))", "{\"1950-01-01 01:02:03.04+00\"}"),
    ("uuid[]", "Array(Nullable(UUID))", "{00112233-4455-6677-8899-aabbccddeeff}"),
    ("mood[]", "Array(Nullable(String))", "{ok}"),
];

/// A source type, a value that fits its native type, and one that does not.
const MISFITS: &[(&str, &str, &str)] = &[
    ("numeric(10,2)", "'1.50'", "'NaN'"),
    ("date", "'2020-01-01'", "'1899-12-31'"),
    ("date", "'2020-01-01'", "'2020-01-01 BC'"),
    ("timestamp", "'2020-01-01 00:00:00.5'", "'2300-01-01'"),
    ("timestamptz", "'2020-01-01'", "'-infinity'"),
    ("int[]", "'{1}'", "'{{1,2},{3,4}}'"),
    ("int[]", "'{1}'", "'[0:0]={1}'"),
    ("text[]", "'{a}'", "NULL"),
    ("date[]", "'{2020-01-01}'", "'{infinity}'"),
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
    let expected = each(&|n, _, to, _| match to.starts_with("Array") {
        true => format!("c{n} {to}"),
        false => format!("c{n} Nullable({to})"),
    });
    for table in ["t", "old"] {
        assert_eq!(columns(&server, table), format!("id Int32, {expected}"));
    }
}

#[test]
fn a_value_that_does_not_fit_widens_its_column_wherever_it_turns_up() {
    let (source, server) = (Source::new(newest()), ClickHouse::new());
    let (mut before, mut after) = (String::new(), String::new());
    for (n, (type_name, fit, misfit)) in MISFITS.iter().enumerate() {
        before += &format!(
            "CREATE TABLE loaded{n} (v {type_name}); INSERT INTO loaded{n} VALUES ({fit}), ({misfit});
             CREATE TABLE streamed{n} (v {type_name} {}); INSERT INTO streamed{n} VALUES ({fit});",
            if *misfit == "NULL" { "" } else { "PRIMARY KEY" }
        );
        after += &format!(
            "INSERT INTO streamed{n} VALUES ({misfit}); ALTER TABLE old ADD c{n} {type_name} DEFAULT {misfit};"
        );
    }
    source.sql(&format!(
        "{before} CREATE TABLE old AS SELECT 1 AS id; CREATE TABLE rewritten AS TABLE old"
    ));
    let follower = follow(&source, &server);
    follower.catch_up();
    source.sql(&format!("{after} ALTER TABLE rewritten ALTER id TYPE date USING 'infinity'"));
    server.allow_reloads("public.streamed*", 1);
    server.allow_reloads("public.rewritten", 1);
    follower.catch_up().says("NaN in column v of public.streamed0 in the row with v = NaN");
    assert_equal(&source, &server);
    assert_eq!(columns(&server, "streamed0"), "v String");

    source.sql("DELETE FROM streamed0 WHERE v = 'NaN'; INSERT INTO streamed0 VALUES (2)");
    follower.catch_up();
    assert_eq!(server.sql("SELECT v FROM sink.streamed0 FINAL ORDER BY v"), "1.50\n2.00");
}
