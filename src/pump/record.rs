//! A record as the pump passes it on, with the verdict on where it goes.

use crate::wal::frame::Span;
use crate::wal::heap::Pages;
use crate::wal::{Kind, Locator, OriginId, Xid};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The shadow replays the record.
    Shadow,
    /// The record becomes a NOOP.
    Decoder(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reason {
    /// It changes a user relation's pages or file.
    UserRelation,
    /// Replaying a lock could block the catalog reads that replay waits for.
    Lock,
    /// It changes no page that the shadow has: a logical message, a conflict horizon, and so on.
    NoPages,
}

impl Verdict {
    #[inline(always)]
    pub fn reason(self) -> Option<Reason> {
        match self {
            Self::Shadow => None,
            Self::Decoder(reason) => Some(reason),
        }
    }
}

impl Reason {
    pub const ALL: [Self; 3] = [Self::UserRelation, Self::Lock, Self::NoPages];

    pub fn name(self) -> &'static str {
        match self {
            Self::UserRelation => "user_relation",
            Self::Lock => "lock",
            Self::NoPages => "no_pages",
        }
    }
}

/// What is known of a record without its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub span: Span,
    pub length: u32,
    pub xid: Xid,
    pub kind: Kind,
    pub info: u8,
    pub verdict: Verdict,
    /// The file that the record is about, or all zeros.
    pub locator: Locator,
}

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub head: Head,
    /// The top-level transaction.
    pub top: Xid,
    /// That of the session which wrote a row, a message or a commit.
    pub origin: OriginId,
    pub pages: Pages,
    /// The data of block 0.
    pub block: &'a [u8],
    pub main: &'a [u8],
}
