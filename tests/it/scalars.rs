//! Stored values of every scalar type that walpump knows print as the server that stored them prints them.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use walpump::catalog::{Charset, OutputFunction};
use walpump::decode::scalar::{Scalar, TextClass};
use walpump::wal::Major;

use crate::support::values::{GENERATORS, OUTPUT_SETTINGS, scalar_values};
use crate::support::{Source, each_major, newest};

/// Types that a column can have and that the server must print, with the reason.
const LEFT_TO_THE_SERVER: [(&str, &str); 7] = [
    ("aclitem", "prints the names of roles"),
    ("gtsvector", "has no input function; found in GiST indexes"),
    ("pg_brin_bloom_summary", "has no input function; found in BRIN indexes"),
    ("pg_brin_minmax_multi_summary", "has no input function; found in BRIN indexes"),
    ("pg_dependencies", "has no input function; found in planner statistics"),
    ("pg_mcv_list", "has no input function; found in planner statistics"),
    ("pg_ndistinct", "has no input function; found in planner statistics"),
];

const AS_TEXT: &str = "format('%s', v)";

#[derive(Clone, Debug)]
struct Sample {
    scalar: Scalar,
    datum: Vec<u8>,
    text: String,
}

fn server(major: Major) -> Source {
    let source = Source::new(major);
    source.sql(&format!("CREATE EXTENSION pageinspect; {GENERATORS}"));
    source
}

/// Stores column `v` of `query`, and reads each datum from its page, beside its text.
/// Also returns the type's output function.
fn stored(
    source: &Source,
    query: &str,
    expected_text: &str,
) -> (OutputFunction, Vec<(Vec<u8>, String)>) {
    let output = source.sql(&format!(
        "{OUTPUT_SETTINGS} SET max_stack_depth = '7MB'; SET jit = off;
         DO $$ BEGIN PERFORM setseed(0.25); END $$;
         CREATE TEMP TABLE t AS {query};
         SELECT probin, prosrc, (SELECT count(*) FROM t)
         FROM pg_attribute JOIN pg_type y ON y.oid = atttypid JOIN pg_proc p ON p.oid = typoutput
         WHERE attrelid = 't'::regclass AND attnum = 1;
         SELECT encode(t_attrs[1], 'hex'), encode(convert_to({expected_text}, 'UTF8'), 'hex')
         FROM generate_series(0, pg_relation_size('t') / 8192 - 1) AS page,
              heap_page_item_attrs(get_raw_page('t', page), 't', do_detoast => true), t
         WHERE t.ctid = t_ctid;"
    ));
    let mut lines = output.lines().map(|line| line.split('|').collect::<Vec<_>>());
    let [library, symbol, count] = lines.next().unwrap()[..] else { panic!("{output}") };
    let values: Vec<_> =
        lines.map(|row| (unhex(row[0]), String::from_utf8(unhex(row[1])).unwrap())).collect();
    assert_eq!(values.len().to_string(), count);
    let library = (!library.is_empty()).then(|| library.into());
    (OutputFunction { library, symbol: symbol.into() }, values)
}

fn samples(source: &Source, query: &str, expected_text: &str) -> Vec<Sample> {
    let (output, values) = stored(source, query, expected_text);
    let scalar = Scalar::of(&output).expect(&output.symbol).on_major(source.major());
    values.into_iter().map(|(datum, text)| Sample { scalar, datum, text }).collect()
}

fn unhex(digits: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

fn samples_of_every_type(source: &Source, count: usize) -> Vec<Sample> {
    (scalar_values(source.major()).iter())
        .flat_map(|values| samples(source, &values.query(count), &values.expected_text("v")))
        .collect()
}

/// Makes the extensions too. conda-forge has pgvector for PostgreSQL 17.
fn samples_of_extensions(source: &Source, count: usize) -> Vec<Sample> {
    source.sql(
        "CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE EXTENSION ltree;
         CREATE CAST (bytea AS hstore) WITHOUT FUNCTION",
    );
    let some = |least| format!("FROM generate_series(1, gen.int({least}, 9 + 0 * n)) i");
    let (any, several) = (some(0), some(1));
    let mut values = vec![
        "gen.text(0, 20)::citext".into(),
        format!(
            "SELECT coalesce(hstore(array_agg(gen.text(0, 9)), array_agg(nullif(gen.text(0, 9), ''))), '') {any}"
        ),
        format!(
            "SELECT coalesce(string_agg(gen.chars('abZ09_', gen.int(1, 17)), '.'), '')::ltree {any}"
        ),
        // The layout of PostgreSQL 8.4: a => bc, d => NULL. Then a later one, with no flag in its header.
        r"'\x02000000010002000000000001000900070000006162636400'::bytea::hstore".into(),
        r"'\x01000000010000800300000061 6263'::bytea::hstore".into(),
    ];
    if source.major() == Major::V17 {
        source.sql("CREATE EXTENSION vector");
        values.extend([
            format!("SELECT array_agg(gen.float4())::vector {several}"),
            format!("SELECT array_agg((random() - 0.5) * 2 ^ gen.int(-24, 16))::halfvec {several}"),
            format!("SELECT array_agg(gen.float4() * gen.int(0, 1)::float4)::vector::sparsevec {several}"),
            "'{1000000000:-1}/1000000000'::sparsevec".into(),
        ]);
    }
    let query = |value| format!("SELECT ({value}) AS v FROM generate_series(1, {count}) n");
    values.iter().flat_map(|value| samples(source, &query(value), AS_TEXT)).collect()
}

/// Prints after other text, and checks what the printer promises of any output.
fn print(scalar: Scalar, datum: &[u8]) -> Option<String> {
    let mut out = b"before".to_vec();
    scalar.print(datum, &Charset::Utf8, &mut out).ok()?;
    let text = str::from_utf8(out.strip_prefix(b"before").unwrap()).unwrap();
    let is_in_class = match scalar.text_class() {
        TextClass::Bool => ["t", "f"].contains(&text),
        TextClass::Integer => text.parse::<i128>().is_ok(),
        TextClass::Float => {
            ["NaN", "Infinity", "-Infinity"].contains(&text)
                || serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
        }
        TextClass::Plain => {
            text.bytes().all(|byte| matches!(byte, b' '..=b'~') && !b"\"\\".contains(&byte))
        }
        TextClass::Verbatim => text.as_bytes() == datum,
        TextClass::Any => true,
    };
    assert!(is_in_class, "{scalar:?} printed {text}");
    Some(text.to_owned())
}

#[track_caller]
fn assert_printed_alike(samples: &[Sample]) {
    assert!(!samples.is_empty());
    let wrong: Vec<_> = (samples.iter())
        .filter_map(|Sample { scalar, datum, text }| {
            let printed = print(*scalar, datum).unwrap_or("an error".into());
            (printed != *text).then(|| format!("{scalar:?}: {printed:.300}, expected {text:.300}"))
        })
        .collect();
    assert!(wrong.is_empty(), "{} differ: {:#?}", wrong.len(), &wrong[..wrong.len().min(20)]);
}

#[test]
fn edge_and_random_values_print_as_the_server_prints_them() {
    each_major(|major| {
        let source = server(major);
        assert_printed_alike(&samples_of_every_type(&source, 60));
        assert_printed_alike(&samples_of_extensions(&source, 200));
    });
}

#[test]
fn floats_print_the_servers_digits_at_powers_of_two_and_at_midpoints() {
    let source = server(newest());
    for query in [
        "SELECT 2::float8 ^ n AS v FROM generate_series(-1074, 1023) n",
        "SELECT (2::float8 ^ n)::float4 AS v FROM generate_series(-149, 127) n",
        "SELECT (2::numeric ^ n * 10::numeric ^ e * m)::float8 AS v
         FROM generate_series(0, 60) n, generate_series(0, 25) e, generate_series(1, 15, 2) m",
        "SELECT (m || 'e' || e)::float4 AS v FROM generate_series(1, 2000) m, generate_series(3, 14) e",
        "SELECT (2::float8 ^ e + m / 8.0)::float8 AS v FROM generate_series(44, 58) e, generate_series(0, 500) m",
        "SELECT (2::float8 ^ e + m / 8.0)::float4 AS v FROM generate_series(15, 29) e, generate_series(0, 500) m",
        "SELECT gen.float8() AS v FROM generate_series(1, 5000)",
        "SELECT gen.float4() AS v FROM generate_series(1, 5000)",
    ] {
        assert_printed_alike(&samples(&source, query, AS_TEXT));
    }
}

#[test]
fn every_day_of_a_calendar_cycle_prints_as_the_server_prints_it() {
    let query = "SELECT date '0200-01-01 BC' + n AS v FROM generate_series(0, 146097) n";
    assert_printed_alike(&samples(&server(newest()), query, AS_TEXT));
}

#[test]
fn deeply_nested_values_print_on_a_small_stack() {
    let source = server(newest());
    // A tsquery is never toasted, so only an array can hold one that is larger than a page.
    let query = "SELECT ARRAY[(repeat('a & ', 20000) || 'a')::tsquery] AS v";
    let (_, mut stored) = stored(&source, query, "v[1]::text");
    let (mut array, text) = stored.remove(0);
    let array_header_and_length_word = 24;
    let datum = array.split_off(array_header_and_length_word);
    let mut deep = vec![Sample { scalar: Scalar::Tsquery, datum, text }];
    for value in [
        "(repeat('[', 20000) || repeat(']', 20000))::jsonb",
        "(repeat('{\"a\":', 20000) || 1 || repeat('}', 20000))::jsonb",
        "('$' || repeat('.a', 10000) || repeat(' + 1', 5000))::jsonpath",
    ] {
        deep.extend(samples(&source, &format!("SELECT {value} AS v"), AS_TEXT));
    }
    let thread = std::thread::Builder::new().stack_size(128 << 10);
    thread.spawn(move || assert_printed_alike(&deep)).unwrap().join().unwrap();
}

#[test]
fn text_inside_any_type_is_converted_from_the_databases_encoding() {
    let source = Source::builder(newest()).initdb_arg("--encoding=LATIN1").start();
    source.sql("CREATE EXTENSION pageinspect; CREATE EXTENSION hstore");
    let characters = (0x80..=0xff).map(|byte| (vec![byte], char::from(byte).to_string()));
    let latin1 = Charset::of_characters(characters.collect());
    for type_name in ["text", "name", "jsonb", "jsonpath", "xml", "tsvector", "tsquery", "hstore"] {
        let key = if type_name == "hstore" { "k=>" } else { "" };
        let query = format!("SELECT ('{key}\"caf' || chr(233) || '\"')::{type_name} AS v");
        let Sample { scalar, datum, text } = samples(&source, &query, AS_TEXT).remove(0);
        assert!(datum.contains(&233) && text.contains("café"));
        let mut out = "é".as_bytes().to_vec();
        scalar.print(&datum, &latin1, &mut out).unwrap();
        assert_eq!(String::from_utf8(out).unwrap(), format!("é{text}"));
    }
}

#[test]
fn every_built_in_base_type_is_printed_and_tested_or_has_a_reason_not_to_be() {
    each_major(|major| {
        let tested: Vec<_> =
            scalar_values(major).iter().map(|values| format!("'{}'", values.type_name)).collect();
        let types = Source::new(major).sql(&format!(
            "SELECT typname, prosrc, y.oid = ANY (ARRAY[{}]::regtype[])
             FROM pg_type y JOIN pg_proc p ON p.oid = typoutput
             WHERE typtype = 'b' AND prosrc <> 'array_out' ORDER BY typname",
            tested.join(",")
        ));
        let mut without_printer = Vec::new();
        for line in types.lines() {
            let [name, symbol, is_tested] = line.split('|').collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            match Scalar::of(&OutputFunction { library: None, symbol: symbol.into() }) {
                Some(_) => assert_eq!(is_tested, "t", "{name} has no test values"),
                None => without_printer.push(name),
            }
        }
        assert_eq!(without_printer, LEFT_TO_THE_SERVER.map(|(name, _reason)| name));
    });
}

#[test]
fn damaged_datums_give_an_error_or_text_of_bounded_size() {
    let source = server(Major::V17);
    let mut samples =
        [samples_of_every_type(&source, 40), samples_of_extensions(&source, 40)].concat();
    samples.retain(|sample| (1..2000).contains(&sample.datum.len()));
    let byte = prop_oneof![any::<u8>(), select(&[0, 1, 0x7f, 0x80, 0xff][..])];
    let edits = prop::collection::vec((any::<Index>(), byte, 1..=4usize), 0..4);
    let damage = (0..samples.len(), edits, prop::option::weighted(0.2, any::<Index>()));
    let config = Config {
        cases: 300_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&damage, |(sample, edits, cut)| {
        let Sample { scalar, mut datum, .. } = samples[sample].clone();
        for (at, byte, run) in edits {
            let at = at.index(datum.len());
            datum[at..].iter_mut().take(run).for_each(|old| *old = byte);
        }
        datum.truncate(cut.map_or(usize::MAX, |cut| cut.index(datum.len())));
        // A sound numeric of a few bytes prints up to 147,456 digits.
        prop_assert!(print(scalar, &datum).is_none_or(|text| text.len() < 1 << 20));
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_fixed_length_datum_of_another_length_and_invalid_text_are_errors_that_say_so() {
    let error = |scalar: Scalar, datum: &[u8]| {
        scalar.print(datum, &Charset::Utf8, &mut Vec::new()).unwrap_err().to_string()
    };
    assert_eq!(error(Scalar::Int8, &[0; 4]), "the stored value has 4 bytes, expected 8");
    assert_eq!(error(Scalar::Text, b"ab\xff"), "byte 0xff at offset 2 has no equivalent in UTF-8");
}
