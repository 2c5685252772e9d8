//! Parsing, without a server. `tests/it/connect.rs` compares the rules with psql's.

use std::io::ErrorKind;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{ConnInfo, Row, frame, syntax};
use crate::error::{Class, Result};

fn parse(text: &str) -> Result<ConnInfo> {
    ConnInfo::parse_with(text, &|name| (name == "PGUSER").then(|| "me".into()))
}

#[test]
fn every_form_of_connection_string_is_read() {
    for (text, stored) in [
        ("", "dbname=me host='' port=5432 user=me"),
        (" shop\n", "dbname=shop host='' port=5432 user=me"),
        ("postgres://u:p@h:1/d\r\n", "dbname=d host=h port=1 user=u"),
        ("postgresql://[::1]:7,b:8/a%20b", "dbname='a b' host=::1,b port=7,8 user=me"),
        ("postgresql://%2Frun%2Fpg/d?user=a@b", "dbname=d host=/run/pg port=5432 user=a@b"),
        ("postgresql:///d?host=/s&ssl=true", "dbname=d host=/s port=5432 sslmode=require user=me"),
        ("Postgres://h/d?sslmode=REQUIRE", "dbname=d host=h port=5432 sslmode=require user=me"),
        (
            "host=@pg oauth_client_secret=s scram_client_key=k",
            "dbname=me host=@pg port=5432 user=me",
        ),
        (r"host = h dbname='it\'s' user=a\ b", r"dbname='it\'s' host=h port=5432 user='a b'"),
        (
            "host=h sslrootcert=system",
            "dbname=me host=h port=5432 sslmode=verify-full sslrootcert=system user=me",
        ),
    ] {
        assert_eq!(parse(text).unwrap().without_password(), stored, "{text}");
    }
}

#[test]
fn a_mistyped_string_is_refused_without_showing_the_password() {
    for text in [
        "postgres://u:hunter/hunter@h/d",
        "postgres://u:12/hunter@h/d",
        "postgres://u:hunter@hunter@h/d",
        "postgres://u:x@y/hunter@h/d",
        "postgres://u:x@y?hunter=1@h/d",
        "postgres://u:hunter%zz@h/d",
        "postgres://u:hunter",
        "postgres://u:hunter@[::1/d",
        "postgres://h?password=hunter@x",
        "postgres://h/d?password=x&hunter=y",
        "postgres:/u:hunter@h/d",
        "postgresql+psycopg://u:hunter@h/d?sslmode=require",
        "u:hunter@h/d",
        "password=x hunter",
        "password=x hunter=y",
        "password='hunter",
        "user= password=hunter",
        "host=h;password=hunter",
        "host=u:hunter@h",
        "dbname=postgres://u:hunter@h",
    ] {
        let error = parse(text).expect_err(text);
        assert_eq!(error.class(), Class::Usage, "{text}");
        assert!(!error.to_string().contains("hunter"), "{text}: {error}");
    }
}

#[test]
fn an_option_that_cannot_be_honoured_is_refused_by_name() {
    for text in [
        "sslcrl=list",
        "sslcrldir=lists",
        "require_auth=scram",
        "require_auth=md5,!password",
        "require_auth=!md5,password",
        "sslnegotiation=direct",
        "requiressl=1",
        "gssencmode=require",
        "sslcertmode=require",
        "sslmode=required",
        "sslmode=''",
        "sslrootcert=system sslmode=require",
        "sslmod=require",
        "connect_timeout=5s",
        "port=65536",
        "port=1,2",
        "hostaddr=name",
    ] {
        let error = parse(text).expect_err(text).to_string();
        assert!(error.contains(text.split('=').next().unwrap()), "{text}: {error}");
    }
}

#[test]
fn connecting_has_a_time_limit_unless_that_is_turned_off() {
    for (text, seconds) in
        [("", Some(30)), ("connect_timeout=5", Some(5)), ("connect_timeout=0", None)]
    {
        assert_eq!(
            parse(text).unwrap().connect_timeout().map(|it| it.as_secs()),
            seconds,
            "{text}"
        );
    }
}

#[test]
fn frames_round_trip_and_bad_lengths_are_refused() {
    let (mut bytes, mut body) = (Vec::new(), vec![9]);
    frame::append(&mut bytes, b'd', &[b"ab", b"c"]);
    assert_eq!(bytes, b"d\0\0\0\x07abc");
    assert_eq!(frame::read(&mut &bytes[..], 3, &mut body).unwrap(), b'd');
    assert_eq!(body, b"abc");

    let mut failure =
        |mut bytes: &[u8], limit| frame::read(&mut bytes, limit, &mut body).unwrap_err().kind();
    assert_eq!(failure(&bytes, 2), ErrorKind::InvalidData);
    assert_eq!(failure(b"d\0\0\0\x03", 9), ErrorKind::InvalidData);
    for cut in 0..bytes.len() {
        assert_eq!(failure(&bytes[..cut], 3), ErrorKind::UnexpectedEof);
    }
}

#[test]
fn a_row_tells_null_from_empty_and_refuses_truncation() {
    let body = b"\0\x03\xff\xff\xff\xff\0\0\0\0\0\0\0\x0242";
    let row = Row::parse(body).unwrap();
    assert_eq!([row.bytes(0), row.bytes(1)], [None, Some(&b""[..])]);
    assert_eq!((row.opt::<u8>(0).unwrap(), row.get::<u8>(2).unwrap()), (None, 42));
    assert!(row.get::<u8>(0).is_err() && row.opt::<u8>(3).is_err() && row.flag(2).is_err());
    assert!((0..body.len()).all(|cut| Row::parse(&body[..cut]).is_err()));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn stored_text_reads_back_and_holds_no_password(name in "[a-z'\\\\= \t\né]{1,12}") {
        let info = parse(&format!("{} password=HUNTER", syntax::pair("dbname", &name))).unwrap();
        let stored = info.without_password();
        let again = parse(&stored).unwrap();
        prop_assert_eq!(again.database(), name);
        let shown = format!("{info} {info:?} {stored}");
        prop_assert!(!shown.contains("HUNTER"));
    }

    #[test]
    fn any_text_parses_or_is_a_usage_error(text in "(postgres://|host=)?[\\[\\]a1é%@:/?&=,' \\\\]{0,16}") {
        prop_assert!(parse(&text).err().is_none_or(|error| error.class() == Class::Usage));
    }
}
