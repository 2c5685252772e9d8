//! Finds the values in a stored tuple, array or range. Never interprets one.

use super::BadValue;
use crate::catalog::Storage;

/// `t_infomask2`, `t_infomask` and `t_hoff`.
const LOGGED_HEADER_BYTES: usize = 5;
/// Where the null bitmap starts in a tuple on a page, which `t_hoff` counts from.
const PAGE_HEADER_BYTES: usize = 23;
const ATTRIBUTE_COUNT_MASK: u16 = 0x07FF;
const HAS_NULLS: u8 = 0x01;
/// The first byte of a TOAST pointer, and the tag of one that points to disk.
const POINTER_MARK: u8 = 0x01;
const ON_DISK: u8 = 18;

/// A value as it is stored, without its length word.
#[derive(Clone, Copy)]
pub(super) enum Stored<'a> {
    Plain(&'a [u8]),
    /// A size-and-method word, then compressed bytes.
    Compressed(&'a [u8]),
    OutOfLine(&'a [u8; 16]),
}

#[derive(Clone, Copy)]
pub(super) enum Attribute<'a> {
    Null,
    /// The tuple is older than the column.
    Absent,
    Stored(Stored<'a>),
}

/// Values laid one after another, aligned from the start of `data`.
#[derive(Clone)]
pub(super) struct Cursor<'a> {
    data: &'a [u8],
    at: usize,
}

impl From<String> for BadValue {
    fn from(why: String) -> Self {
        Self(why.into())
    }
}

#[cold]
pub(super) fn cut_short() -> BadValue {
    BadValue::new("the stored bytes end before the value does")
}

/// The 32-bit word with this index.
pub(super) fn word(bytes: &[u8], index: usize) -> Result<u32, BadValue> {
    bytes.as_chunks().0.get(index).copied().map(u32::from_le_bytes).ok_or_else(cut_short)
}

/// Whether a null bitmap says that the value with this index is there.
#[inline(always)]
pub(super) fn is_present(bitmap: &[u8], index: usize) -> bool {
    bitmap.get(index / 8).is_none_or(|byte| byte >> (index % 8) & 1 == 1)
}

impl<'a> Cursor<'a> {
    pub fn new(data: &'a [u8]) -> Self {
        Self { data, at: 0 }
    }

    #[inline(always)]
    pub fn align(&mut self, storage: Storage) {
        let mask = usize::from(storage.align).saturating_sub(1);
        self.at = (self.at + mask) & !mask;
    }

    #[inline(always)]
    pub fn take(&mut self, storage: Storage) -> Result<Stored<'a>, BadValue> {
        match storage.length {
            length @ 1.. => {
                self.align(storage);
                self.bytes(0, length as usize).map(Stored::Plain)
            }
            -1 => self.varlena(storage),
            _ => self.c_string(),
        }
    }

    /// Takes `total` bytes, and returns those after the header.
    #[inline(always)]
    fn bytes(&mut self, header: usize, total: usize) -> Result<&'a [u8], BadValue> {
        let bytes = self.data.get(self.at + header..self.at + total).ok_or_else(cut_short)?;
        self.at += total;
        Ok(bytes)
    }

    #[inline(always)]
    fn varlena(&mut self, storage: Storage) -> Result<Stored<'a>, BadValue> {
        let first = *self.data.get(self.at).ok_or_else(cut_short)?;
        if first == POINTER_MARK {
            return self.pointer();
        }
        // Padding is zero, so an odd byte is a one-byte length, which is never aligned.
        if first & 1 == 1 {
            return self.bytes(1, usize::from(first >> 1)).map(Stored::Plain);
        }
        self.align(storage);
        let header = word(self.data.get(self.at..).ok_or_else(cut_short)?, 0)?;
        let content = self.bytes(4, (header >> 2) as usize)?;
        match header & 3 {
            0 => Ok(Stored::Plain(content)),
            2 => Ok(Stored::Compressed(content)),
            _ => Err(BadValue::new("a value has a short length word after padding")),
        }
    }

    fn pointer(&mut self) -> Result<Stored<'a>, BadValue> {
        match self.bytes(1, usize::from(ON_DISK))?.split_last_chunk() {
            Some(([ON_DISK], pointer)) => Ok(Stored::OutOfLine(pointer)),
            _ => Err(BadValue::new("a TOAST pointer does not point to disk")),
        }
    }

    fn c_string(&mut self) -> Result<Stored<'a>, BadValue> {
        let rest = self.data.get(self.at..).ok_or_else(cut_short)?;
        let length = memchr::memchr(0, rest).ok_or_else(cut_short)?;
        self.at += length + 1;
        Ok(Stored::Plain(&rest[..length]))
    }
}

/// A tuple's attributes, in order.
#[derive(Clone)]
pub(super) struct Attributes<'a> {
    values: Cursor<'a>,
    /// Empty if nothing is null.
    bitmap: &'a [u8],
    count: usize,
    taken: usize,
}

impl<'a> Attributes<'a> {
    /// `tuple` is as WAL logs it.
    #[inline]
    pub fn new(tuple: &'a [u8]) -> Result<Self, BadValue> {
        let damaged = || BadValue::new("the tuple's header is damaged");
        let (&[low, high, flags, _, data_offset], rest) =
            tuple.split_first_chunk::<LOGGED_HEADER_BYTES>().ok_or_else(damaged)?;
        let count = usize::from(u16::from_le_bytes([low, high]) & ATTRIBUTE_COUNT_MASK);
        let (header, data) = (usize::from(data_offset).checked_sub(PAGE_HEADER_BYTES))
            .and_then(|at| rest.split_at_checked(at))
            .ok_or_else(damaged)?;
        let bitmap_bytes = if flags & HAS_NULLS == 0 { 0 } else { count.div_ceil(8) };
        let bitmap = header.get(..bitmap_bytes).ok_or_else(damaged)?;
        Ok(Self { values: Cursor::new(data), bitmap, count, taken: 0 })
    }

    #[inline(always)]
    pub fn taken(&self) -> usize {
        self.taken
    }

    #[inline(always)]
    pub fn take(&mut self, storage: Storage) -> Result<Attribute<'a>, BadValue> {
        let index = self.taken;
        self.taken += 1;
        if index >= self.count {
            Ok(Attribute::Absent)
        } else if is_present(self.bitmap, index) {
            self.values.take(storage).map(Attribute::Stored)
        } else {
            Ok(Attribute::Null)
        }
    }

    /// Anything left over means that the tuple was read under the wrong layout.
    #[inline]
    pub fn finish(&self) -> Result<(), BadValue> {
        match self.taken >= self.count && self.values.at == self.values.data.len() {
            true => Ok(()),
            false => Err(BadValue::new("the tuple holds more than its columns account for")),
        }
    }
}

/// Whether a tuple stores no value for this column. False if its header is damaged.
pub fn is_null(tuple: &[u8], attnum: i16) -> bool {
    let index = usize::try_from(attnum).ok().and_then(|number| number.checked_sub(1));
    (Attributes::new(tuple).ok().zip(index))
        .is_some_and(|(tuple, index)| index >= tuple.count || !is_present(tuple.bitmap, index))
}
