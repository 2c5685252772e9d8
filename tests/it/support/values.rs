//! SQL that makes edge values and seeded random values of every built-in scalar type.

use walpump::pgwire::quote_literal;
use walpump::wal::Major;

/// Creates schema `gen`, which [`Values::query`] needs, in a UTF8 database.
pub const GENERATORS: &str = include_str!("values.sql");

/// Creates hstore under a library name that walpump does not know, so that only the shadow can print it.
pub const FOREIGN_HSTORE: &str = "CREATE EXTENSION hstore; \
    UPDATE pg_proc SET probin = '$libdir/hstore.so' WHERE proname = 'hstore_out';";

/// Settings under which a server prints values as walpump does.
pub const OUTPUT_SETTINGS: &str = "SET TimeZone = 'UTC'; SET DateStyle = 'ISO'; \
    SET IntervalStyle = 'postgres'; SET bytea_output = 'hex'; SET extra_float_digits = 1; \
    SET lc_monetary = 'C';";

pub struct Values {
    /// The type, as a column's definition spells it.
    pub type_name: &'static str,
    /// An expression that can be cast to the type.
    random: &'static str,
    /// Input texts.
    edges: Vec<&'static str>,
}

impl Values {
    /// A query for one column, `v`: the edge values, and then `count` that follow `setseed()`.
    pub fn query(&self, count: usize) -> String {
        let Self { type_name, random, edges } = self;
        let edges =
            edges.iter().map(|edge| format!("SELECT {}::{type_name} AS v", quote_literal(edge)));
        let random =
            format!("SELECT ({random})::{type_name} AS v FROM generate_series(1, {count})");
        edges.chain([random]).collect::<Vec<_>>().join(" UNION ALL ")
    }

    /// An expression for the text that walpump should print for `value`.
    pub fn expected_text(&self, value: &str) -> String {
        // Unlike a cast to text, `format` calls the output function.
        let cast = if self.type_name.starts_with("reg") { "::oid" } else { "" };
        format!("format('%s', {value}{cast})")
    }
}

/// Every scalar type that walpump prints itself.
pub fn scalar_values(major: Major) -> Vec<Values> {
    let references = REFERENCES.split(' ').map(|name| (name, "gen.unsigned32()::oid", "0|1259"));
    let added = ADDED_IN_17.iter().filter(|_| major >= Major::V17);
    (TYPES.iter().copied().chain(references))
        .map(|(type_name, random, edges)| {
            let added = added.clone().filter(|(name, _)| *name == type_name);
            let lists = [edges].into_iter().chain(added.map(|(_, edges)| *edges));
            let edges =
                lists.filter(|list| !list.is_empty()).flat_map(|list| list.split('|')).collect();
            Values { type_name, random, edges }
        })
        .collect()
}

const REFERENCES: &str = "regclass regcollation regconfig regdictionary regnamespace regoper \
    regoperator regproc regprocedure regrole regtype";

const TEXTS: &str = "|NULL| padded  |\"|\\|\u{2028}\u{10ffff}";
const TIMESTAMPS: &str = "infinity|-infinity|epoch|2000-01-01|1999-12-31 23:59:59.999999|\
    4714-11-24 BC|0001-12-31 23:59:59.5 BC|0001-01-01|1900-03-01|2000-02-29|2100-02-28|\
    9999-12-31 23:59:59.999999|10000-01-01|294276-12-31 23:59:59.999999";
const ADDRESSES: &str = "0.0.0.0/0|255.255.255.255|10.0.0.0/8|::|::/0|::1|::2|::1:0|::1.2.3.4|\
    ::ffff:1.2.3.4|::ffff:0:0/96|::fffe:1.2.3.4|1::|1:0:0:2:0:0:3:4|1:0:2:3:4:5:6:7";
const SNAPSHOTS: &str = "1:1:|10:20:10,14,15|1:9223372036854775807:9223372036854775806";

/// A type, an expression for a random value, and edge values with `|` between them.
#[rustfmt::skip]
const TYPES: &[(&str, &str, &str)] = &[
    ("bool", "random() < 0.5", "t|f"),
    ("int2", "gen.signed(16)", "0|-32768|32767"),
    ("int4", "gen.signed(32)", "0|-2147483648|2147483647"),
    ("int8", "gen.signed(64)", "0|-9223372036854775808|9223372036854775807"),
    ("oid", "gen.unsigned32()", "0|4294967295"),
    ("xid", "gen.unsigned32()::text", "0|4294967295"),
    ("cid", "gen.unsigned32()::text", "0|4294967295"),
    ("xid8", "abs(gen.signed(63))::text", "0|18446744073709551615"),
    ("float4", "gen.float4()",
        "0|-0|NaN|Infinity|-Infinity|1e-45|1.17549435e-38|3.4028235e38|0.0001|0.000099999994|\
         999999.94|1e6|16777216|33554448|67108872|9e9"),
    ("float8", "gen.float8()",
        "0|-0|NaN|Infinity|-Infinity|5e-324|2.2250738585072014e-308|1.7976931348623157e308|0.0001|\
         0.00009999999999999999|999999999999999.9|1e15|1e22|1e23|9007199254740992|1e100|0.3"),
    ("numeric", "gen.numeric(40)",
        "0|0.000|NaN|Infinity|-Infinity|9999|10000|-0.0001|0.00001|1e-63|1e-64|1e255|-1e256|\
         1e-16383|1e131071"),
    ("numeric(12,4)", "gen.signed(40) / 10000.0", "0|NaN|-99999999.9999"),
    ("numeric(5,-3)", "gen.signed(26)", "0|499|500"),
    ("money", "gen.signed(64) / 100.0", "0|-0.01|999.99|1000|-92233720368547758.08|92233720368547758.07"),
    ("text", "gen.text(0, 80)", TEXTS),
    ("varchar(30)", "gen.text(0, 30)", TEXTS),
    ("char(12)", "gen.text(0, 12)", TEXTS),
    ("name", "gen.text(0, 70)", TEXTS),
    ("refcursor", "gen.text(0, 20)", TEXTS),
    ("\"char\"", "gen.int(-128, 127)::int", "|\\|\"|\\200|\\377"),
    ("bytea", "decode(gen.hex(2 * gen.int(0, 70)), 'hex')", "|\\x00ff"),
    ("bit(11)", "gen.chars('01', 11)", "00000000000"),
    ("varbit", "gen.chars('01', gen.int(0, 70))", "|1|00000000"),
    ("uuid", "gen.hex(32)", "00000000-0000-0000-0000-000000000000|ffffffff-ffff-ffff-ffff-ffffffffffff"),
    ("date", "gen.timestamp()",
        "infinity|-infinity|4714-11-24 BC|0001-12-31 BC|0001-02-29 BC|0001-01-01|2000-02-29|10000-01-01|5874897-12-31"),
    ("time", "gen.time()", "00:00|24:00|23:59:59.999999|00:00:00.000001|00:00:00.1"),
    ("timetz",
        "gen.time() || gen.pick('+', '-') || gen.int(0, 15) || gen.pick('', ':30', ':00:07', ':59:59')",
        "00:00+00|24:00-15:59:59|12:00-00:00:01"),
    ("timestamp", "gen.timestamp()", TIMESTAMPS),
    ("timestamptz", "gen.timestamp()", TIMESTAMPS),
    ("interval",
        "format('%s mons %s days %s us', gen.signed(32) * gen.int(0, 1), gen.signed(32) * gen.int(0, 1), \
         gen.signed(64) * gen.int(0, 1))",
        "0|1 year 1 mon 1 day 1 s|-1 year -1 mon -1 day -1 s|-1 mon +1 day -0.5 s|-1 day +100 hours|\
         2147483647 mons 2147483647 days 9223372036854775807 us|\
         -2147483648 mons -2147483648 days -9223372036854775808 us"),
    ("json", "jsonb_pretty(gen.jsonb(2))", " {\"a\" :1, \"a\":1e3 } |\"\\u0000\""),
    ("jsonb", "gen.jsonb(3)", "{}|[]|\"\"|null|-0.0|1e300|[[]]|[1]|[[], {}, [{}]]|{\"\": {\"\": \"\"}}"),
    ("jsonpath", "gen.pick('', 'strict ') || gen.pick(gen.path(3), gen.path_predicate(2))",
        "$|strict $.a|(1).type()|1.5e10|(1 * 2).abs() + 3|$ ? (@.a == $\"b c\")"),
    ("xml", "xmlelement(name a, xmlattributes(gen.hex(3) AS b), gen.chars('a<>&\"é\n', gen.int(0, 30)))",
        "|text|\n<a/>|\n\n<a/>|<?xml version=\"1.0\"?>|<?xml version=\"1.0\"?>\n<a/>|\
         <?xml version='1.0' encoding='LATIN1' ?>\n\n<a>é</a>|<?xml version=\"1.1\"?>\n<a/>|\
         <?xml\n version = '1.0'\tencoding=\"UTF-8\" standalone = 'yes' ?><a/>|\
         <?xml version=\"1.0\" standalone=\"no\"?>\n<a/>|<?xml-stylesheet href=\"a\"?>\n<a/>"),
    ("inet", "gen.inet()", ADDRESSES),
    ("cidr", "gen.inet()", ADDRESSES),
    ("macaddr", "gen.hex(12)", "00:00:00:00:00:00"),
    ("macaddr8", "gen.hex(16)", "08:00:2b:01:02:03"),
    ("point", "gen.point()", "(0,-0)|(NaN,-Infinity)"),
    ("line", "format('{%s,1,%s}', gen.float8(), gen.float8())", "{1,0,NaN}"),
    ("lseg", "lseg(gen.point(), gen.point())", "[(0,0),(0,0)]"),
    ("box", "box(gen.point(), gen.point())", "(0,1),(1,0)"),
    ("path", "format(gen.pick('[%s]', '(%s)'), gen.points())", "[(0,0)]"),
    ("polygon", "'(' || gen.points() || ')'", "((0,0))"),
    ("circle", "circle(gen.point(), abs(gen.float8()))", "<(0,0),0>"),
    ("tsvector", "gen.tsvector()", "|a|a:1 ab:2A,16383C"),
    ("tsquery", "gen.tsquery(4)", "|!!a|a <-> (b <-> c)|(a <-> b) <0> c|a:*ABCD"),
    ("tid", "format('(%s,%s)', gen.unsigned32(), gen.int(0, 65535))", "(0,0)|(4294967295,65535)"),
    ("pg_lsn", "gen.hex(gen.int(1, 8)) || '/' || gen.hex(gen.int(1, 8))", "0/0|FFFFFFFF/FFFFFFFF"),
    ("pg_snapshot", "format('%s:999:%s', gen.int(1, 99), gen.pick('', '100', '100,998'))", SNAPSHOTS),
    ("txid_snapshot", "format('%s:999:%s', gen.int(1, 99), gen.pick('', '100', '100,998'))", SNAPSHOTS),
    ("int2vector", "gen.signed(16) || ' ' || gen.signed(16)", "|0|-32768 32767 1"),
    ("oidvector", "gen.unsigned32() || ' ' || gen.unsigned32()", "|0|4294967295 1 2"),
    ("pg_node_tree", "SELECT prosqlbody FROM pg_proc WHERE oid = 'gen.hex'::regproc", ""),
];

const ADDED_IN_17: &[(&str, &str)] = &[
    ("interval", "infinity|-infinity"),
    (
        "jsonpath",
        "$.bigint().boolean().date().integer().number().string()|\
         $.decimal().decimal(4).decimal(+4,-2)|$.time().time(1).time_tz().time_tz(2)|\
         $.timestamp().timestamp(3).timestamp_tz().timestamp_tz(4)",
    ),
];
