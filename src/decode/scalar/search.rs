//! `tsvector` and `tsquery`, the types of full-text search.

use smallvec::{SmallVec, smallvec};

use super::datum::{BadValue, Budget, Reader};
use super::digits::{push_integer, push_joined};
use crate::decode::limits::check_text;

pub(super) fn print_tsvector(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let mut reader = Reader(datum);
    let count = reader.u32()?;
    let entries = reader.items(count)?;
    let mut budget = Budget(reader.0.len());
    for (index, &entry) in entries.iter().enumerate() {
        if index > 0 {
            out.push(b' ');
        }
        // From the low end: one bit for "has positions", 11 of length, and 20 of offset.
        let entry = u32::from_le_bytes(entry) as usize;
        let (length, offset) = ((entry >> 1) & 0x7ff, entry >> 12);
        budget.spend(length)?;
        push_lexeme(reader.at(offset)?.bytes(length)?, out);
        if entry & 1 == 0 {
            continue;
        }
        let mut list = reader.at((offset + length).next_multiple_of(2))?;
        let count = list.u16()?;
        budget.spend(count.into())?;
        if count > 0 {
            out.push(b':');
        }
        push_joined(list.items(count.into())?, b',', out, |&position, out| {
            let position = u16::from_le_bytes(position);
            push_integer(position & 0x3fff, out);
            out.extend([None, Some(b'C'), Some(b'B'), Some(b'A')][usize::from(position >> 14)]);
        });
    }
    Ok(())
}

fn push_lexeme(lexeme: &[u8], out: &mut Vec<u8>) {
    out.push(b'\'');
    let mut from = 0;
    // Each quote or backslash ends one piece and starts the next, and so is doubled.
    for at in memchr::memchr2_iter(b'\'', b'\\', lexeme) {
        out.extend_from_slice(&lexeme[from..=at]);
        from = at;
    }
    out.extend_from_slice(&lexeme[from..]);
    out.push(b'\'');
}

const OPERAND: u8 = 1;
const OPERATOR: u8 = 2;

/// In the order of how tightly they bind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Operator {
    Or,
    And,
    Phrase,
    Not,
}

/// What is left to print. A query nests deeper than a thread's stack would.
enum QueryPart {
    /// An operator that binds less tightly than `bare_from` needs parentheses here.
    Item {
        index: usize,
        bare_from: Operator,
    },
    Infix {
        operator: Operator,
        distance: i16,
    },
    Close,
}

pub(super) fn print_tsquery(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    const DAMAGED: BadValue = BadValue::new("the stored tsquery has an unknown or missing item");
    let mut reader = Reader(datum);
    let count = reader.u32()?;
    let items = reader.items::<12>(count)?;
    if items.is_empty() {
        return Ok(());
    }
    let (mut budget, start) = (Budget(items.len()), out.len());
    let mut parts: SmallVec<[QueryPart; 16]> =
        smallvec![QueryPart::Item { index: 0, bare_from: Operator::Or }];
    while let Some(part) = parts.pop() {
        let (index, bare_from) = match part {
            QueryPart::Item { index, bare_from } => (index, bare_from),
            QueryPart::Infix { operator, distance } => {
                push_infix(operator, distance, out);
                continue;
            }
            QueryPart::Close => {
                out.extend_from_slice(b" )");
                continue;
            }
        };
        budget.spend(1)?;
        let mut item = Reader(items.get(index).ok_or(DAMAGED)?);
        let operator = match item.array()? {
            [OPERAND, weights] => {
                push_operand(item, weights, reader, out)?;
                // Any number of operands can name the same lexeme.
                check_text(out.len() - start)?;
                continue;
            }
            [OPERATOR, 1] => Operator::Not,
            [OPERATOR, 2] => Operator::And,
            [OPERATOR, 3] => Operator::Or,
            [OPERATOR, 4] => Operator::Phrase,
            _ => return Err(DAMAGED),
        };
        if operator < bare_from {
            out.extend_from_slice(b"( ");
            parts.push(QueryPart::Close);
        }
        // Phrases group to the left, so one on the right of another keeps its parentheses.
        let bare_from = if operator == Operator::Phrase { Operator::Not } else { operator };
        parts.push(QueryPart::Item { index: index + 1, bare_from });
        let distance = item.u16()? as i16;
        parts.push(QueryPart::Infix { operator, distance });
        if operator != Operator::Not {
            parts
                .push(QueryPart::Item { index: index + item.u32()? as usize, bare_from: operator });
        }
    }
    Ok(())
}

fn push_infix(operator: Operator, distance: i16, out: &mut Vec<u8>) {
    match operator {
        Operator::Not => out.push(b'!'),
        Operator::Or => out.extend_from_slice(b" | "),
        Operator::And => out.extend_from_slice(b" & "),
        Operator::Phrase if distance == 1 => out.extend_from_slice(b" <-> "),
        Operator::Phrase => {
            out.extend_from_slice(b" <");
            push_integer(distance, out);
            out.extend_from_slice(b"> ");
        }
    }
}

fn push_operand(
    mut item: Reader,
    weights: u8,
    lexemes: Reader,
    out: &mut Vec<u8>,
) -> Result<(), BadValue> {
    let ([is_prefix, _padding], _checksum) = (item.array()?, item.u32()?);
    // From the low end: 12 bits of length, and 20 of offset.
    let place = item.u32()? as usize;
    push_lexeme(lexemes.at(place >> 12)?.bytes(place & 0xfff)?, out);
    if weights != 0 || is_prefix != 0 {
        out.push(b':');
    }
    if is_prefix != 0 {
        out.push(b'*');
    }
    for (bit, letter) in [(8, b'A'), (4, b'B'), (2, b'C'), (1, b'D')] {
        if weights & bit != 0 {
            out.push(letter);
        }
    }
    Ok(())
}
