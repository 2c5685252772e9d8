//! Holds messages, and the rows of tables whose one column is `id int`, against `test_decoding`.

use crate::support::{Changes, Line, Source};

pub const CREATE_SLOT: &str =
    "SELECT pg_create_logical_replication_slot('oracle', 'test_decoding')";

pub fn is_message(line: &Line) -> bool {
    line.op() == "message"
}

/// `lsn|xid|data`, with the data in hex. A message outside a transaction has no xid.
/// Rows have no `lsn` here, as the two name different records for an `ON CONFLICT` insert.
fn as_test_decoding(line: &Line) -> String {
    let data = if is_message(line) {
        let content = match line["content"].as_str() {
            Some(text) => text.as_bytes().to_vec(),
            None => hex::decode(line.text("content_hex")).unwrap(),
        };
        let head = format!(
            "message: transactional: {} prefix: {}, sz: {} content:",
            u8::from(line["transactional"] == true),
            line.text("prefix"),
            content.len()
        );
        [head.into_bytes(), content].concat()
    } else {
        let row = if line.op() == "delete" { "old" } else { "new" };
        let rest = match line.op() {
            "truncate" => "(no-flags)".to_owned(),
            _ => format!("id[integer]:{}", line[row]["id"]),
        };
        format!("table public.{}: {}: {rest}", line.name(), line.op().to_uppercase()).into_bytes()
    };
    let lsn = if is_message(line) { line.text("lsn") } else { "" };
    format!("{lsn}|{}|{}", line["xid"], hex::encode(data))
}

/// With `only_local`, the oracle leaves out whatever has an origin.
#[track_caller]
pub fn assert_equal(source: &Source, changes: &Changes, only_local: bool) {
    let oracle = source.sql(&format!(
        "SELECT CASE WHEN data LIKE 'message: %' THEN lsn END,
             CASE WHEN data LIKE 'message: transactional: 0%' THEN 'null' ELSE xid::text END,
             encode(data, 'hex')
         FROM pg_logical_slot_peek_binary_changes('oracle', NULL, NULL, 'only-local', '{only_local}')
         WHERE data LIKE 'table %' OR data LIKE 'message: %'"
    ));
    assert!(!oracle.is_empty());
    let mut expected = oracle.lines();
    for line in changes.lines.iter().filter(|line| !matches!(line.op(), "schema" | "commit")) {
        let (found, expected) = (as_test_decoding(line), expected.next().unwrap_or_default());
        assert!(
            found == expected,
            "{:.300}\nis {found:.300}\nnot {expected:.300}",
            line.0.to_string()
        );
    }
    assert_eq!(expected.next().map(|line| format!("{line:.300}")), None);
}
