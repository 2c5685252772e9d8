//! `jsonpath`. What is left to print is kept on a stack of our own, as paths nest without limit.

use smallvec::SmallVec;

use super::datum::{BadValue, Budget, Reader};
use super::digits::push_integer;
use super::numeric::Numeric;
use crate::decode::OutputCursor;
use crate::decode::escape::push_string;
use crate::decode::limits::check_text;

const STRICT: u32 = 1;
const LAX: u32 = 0x8000_0001;

const DAMAGED: BadValue =
    BadValue::new("the stored jsonpath has an unknown version or kind of item");

/// How tightly an operator binds.
type Priority = u8;
const COMPARISON: Priority = 2;
const SIGN: Priority = 5;
const NO_OPERATOR: Priority = 6;

/// How an item is stored and printed.
#[derive(Clone, Copy)]
enum Form {
    Word(&'static str),
    /// A string after a prefix.
    String(&'static str),
    Number,
    Bool,
    Infix(&'static str, Priority),
    Sign(&'static str),
    /// Up to so many arguments, between an opener and a closer.
    Call(&'static str, usize, &'static str),
    Key,
    AnyKey,
    AnyDepth,
    Subscripts,
    LikeRegex,
}

impl Form {
    /// By `JsonPathItemType`, to which new majors only append.
    fn of(kind: u8) -> Result<Self, BadValue> {
        Ok(match kind {
            0 => Self::Word("null"),
            1 => Self::String(""),
            2 => Self::Number,
            3 => Self::Bool,
            4 => Self::Infix(" && ", 1),
            5 => Self::Infix(" || ", 0),
            6 => Self::Call("!(", 1, ")"),
            7 => Self::Call("(", 1, ") is unknown"),
            8 => Self::Infix(" == ", COMPARISON),
            9 => Self::Infix(" != ", COMPARISON),
            10 => Self::Infix(" < ", COMPARISON),
            11 => Self::Infix(" > ", COMPARISON),
            12 => Self::Infix(" <= ", COMPARISON),
            13 => Self::Infix(" >= ", COMPARISON),
            14 => Self::Infix(" + ", 3),
            15 => Self::Infix(" - ", 3),
            16 => Self::Infix(" * ", 4),
            17 => Self::Infix(" / ", 4),
            18 => Self::Infix(" % ", 4),
            19 => Self::Sign("+"),
            20 => Self::Sign("-"),
            21 => Self::Word("[*]"),
            22 => Self::AnyKey,
            23 => Self::Subscripts,
            24 => Self::AnyDepth,
            25 => Self::Key,
            26 => Self::Word("@"),
            27 => Self::Word("$"),
            28 => Self::String("$"),
            29 => Self::Call("?(", 1, ")"),
            30 => Self::Call("exists (", 1, ")"),
            31 => Self::Word(".type()"),
            32 => Self::Word(".size()"),
            33 => Self::Word(".abs()"),
            34 => Self::Word(".floor()"),
            35 => Self::Word(".ceiling()"),
            36 => Self::Word(".double()"),
            37 => Self::Call(".datetime(", 1, ")"),
            38 => Self::Word(".keyvalue()"),
            40 => Self::Word("last"),
            41 => Self::Infix(" starts with ", COMPARISON),
            42 => Self::LikeRegex,
            43 => Self::Word(".bigint()"),
            44 => Self::Word(".boolean()"),
            45 => Self::Word(".date()"),
            46 => Self::Call(".decimal(", 2, ")"),
            47 => Self::Word(".integer()"),
            48 => Self::Word(".number()"),
            49 => Self::Word(".string()"),
            50 => Self::Call(".time(", 1, ")"),
            51 => Self::Call(".time_tz(", 1, ")"),
            52 => Self::Call(".timestamp(", 1, ")"),
            53 => Self::Call(".timestamp_tz(", 1, ")"),
            _ => return Err(DAMAGED),
        })
    }

    fn priority(self) -> Priority {
        match self {
            Self::Infix(_, priority) => priority,
            Self::Sign(_) => SIGN,
            _ => NO_OPERATOR,
        }
    }
}

/// Where an item stands, which decides whether an operator gets parentheses.
#[derive(Clone, Copy)]
enum Place {
    /// At the top, or after another item of a chain.
    Chain,
    Argument,
    OperandOf(Priority),
}

enum PathPart<'a> {
    Item(usize, Place),
    Text(&'static str),
    Pattern { pattern: &'a [u8], flags: u32 },
}

struct Printer<'a> {
    items: Reader<'a>,
    /// The last part is the next to print.
    parts: SmallVec<[PathPart<'a>; 16]>,
    budget: Budget,
}

pub(super) fn print(datum: &[u8], out: &mut Vec<u8>) -> Result<(), BadValue> {
    let (mut items, start) = (Reader(datum), out.len());
    match items.u32()? {
        STRICT => out.extend_from_slice(b"strict "),
        LAX => {}
        _ => return Err(DAMAGED),
    }
    let mut printer = Printer { items, parts: SmallVec::new(), budget: Budget(datum.len()) };
    printer.item(0, Place::Chain, out)?;
    while let Some(part) = printer.parts.pop() {
        match part {
            PathPart::Item(at, place) => printer.item(at, place, out)?,
            PathPart::Text(text) => out.extend_from_slice(text.as_bytes()),
            PathPart::Pattern { pattern, flags } => push_pattern(pattern, flags, out),
        }
        check_text(out.len() - start)?;
    }
    Ok(())
}

impl<'a> Printer<'a> {
    /// Prints the start of an item, and leaves parts for its arguments and for the rest of its chain.
    fn item(&mut self, at: usize, place: Place, out: &mut Vec<u8>) -> Result<(), BadValue> {
        let form = Form::of(self.items.at(at)?.bytes(1)?[0])?;
        let mut fields = self.items.at((at + 1).next_multiple_of(4))?;
        let unread = fields.0.len();
        let next = fields.u32()? as usize;
        if next != 0 {
            self.parts.push(PathPart::Item(at + next, Place::Chain));
        }
        let parenthesised = match (form, place) {
            (Form::Number, _) => next != 0,
            (Form::Infix(..) | Form::Sign(_) | Form::LikeRegex, place) => match place {
                Place::Chain => true,
                Place::Argument => false,
                Place::OperandOf(outer) => form.priority() <= outer,
            },
            _ => false,
        };
        if parenthesised {
            out.push(b'(');
            self.parts.push(PathPart::Text(")"));
        }
        let first_part = self.parts.len();
        self.body(form, at, &mut fields, out)?;
        self.parts[first_part..].reverse();
        self.budget.spend(unread - fields.0.len())
    }

    /// Adds parts in the order in which they print. Links count from the item's start, `at`.
    fn body(
        &mut self,
        form: Form,
        at: usize,
        fields: &mut Reader<'a>,
        out: &mut Vec<u8>,
    ) -> Result<(), BadValue> {
        let operand =
            |link: u32| PathPart::Item(at + link as usize, Place::OperandOf(form.priority()));
        let argument = |link: u32| PathPart::Item(at + link as usize, Place::Argument);
        match form {
            Form::Word(word) => out.extend_from_slice(word.as_bytes()),
            Form::String(prefix) => {
                out.extend_from_slice(prefix.as_bytes());
                push_string(counted(fields)?, out);
            }
            Form::Number => Numeric::parse(fields.varlena()?)?.put(&mut OutputCursor::new(out)),
            Form::Bool if fields.array()? == [0] => out.extend_from_slice(b"false"),
            Form::Bool => out.extend_from_slice(b"true"),
            Form::Infix(operator, _) => {
                let (left, right) = (operand(fields.u32()?), operand(fields.u32()?));
                self.parts.extend([left, PathPart::Text(operator), right]);
            }
            Form::Sign(sign) => self.parts.extend([PathPart::Text(sign), operand(fields.u32()?)]),
            Form::Call(opener, most_arguments, closer) => {
                for before in [opener, ","].into_iter().take(most_arguments) {
                    match fields.u32()? {
                        0 if before == "," => {}
                        0 => self.parts.push(PathPart::Text(before)),
                        link => self.parts.extend([PathPart::Text(before), argument(link)]),
                    }
                }
                self.parts.push(PathPart::Text(closer));
            }
            Form::Key => {
                out.push(b'.');
                push_string(counted(fields)?, out);
            }
            Form::AnyKey => out.extend_from_slice(b".*"),
            Form::AnyDepth => push_depths(fields.u32()?, fields.u32()?, out),
            Form::Subscripts => {
                for index in 0..fields.u32()? {
                    let before = if index == 0 { "[" } else { "," };
                    self.parts.extend([PathPart::Text(before), argument(fields.u32()?)]);
                    if let link @ 1.. = fields.u32()? {
                        self.parts.extend([PathPart::Text(" to "), argument(link)]);
                    }
                }
                self.parts.push(PathPart::Text("]"));
            }
            Form::LikeRegex => {
                let (flags, subject) = (fields.u32()?, operand(fields.u32()?));
                let pattern = counted(fields)?;
                self.parts.extend([subject, PathPart::Pattern { pattern, flags }]);
            }
        }
        Ok(())
    }
}

fn counted<'a>(fields: &mut Reader<'a>) -> Result<&'a [u8], BadValue> {
    let length = fields.u32()?;
    fields.bytes(length as usize)
}

fn push_depths(first: u32, last: u32, out: &mut Vec<u8>) {
    let push_depth = |depth, out: &mut Vec<u8>| match depth {
        u32::MAX => out.extend_from_slice(b"last"),
        _ => push_integer(depth, out),
    };
    out.extend_from_slice(b".**");
    if (first, last) == (0, u32::MAX) {
        return;
    }
    out.push(b'{');
    push_depth(first, out);
    if last != first {
        out.extend_from_slice(b" to ");
        push_depth(last, out);
    }
    out.push(b'}');
}

fn push_pattern(pattern: &[u8], flags: u32, out: &mut Vec<u8>) {
    out.extend_from_slice(b" like_regex ");
    push_string(pattern, out);
    if flags != 0 {
        out.extend_from_slice(b" flag \"");
        out.extend((0..5).filter(|bit| flags & (1 << bit) != 0).map(|bit| b"ismxq"[bit]));
        out.push(b'"');
    }
}
