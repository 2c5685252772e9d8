//! Turns stored tuples into values, under a table's descriptor.

mod codec;
mod contradiction;
mod copy_text;
mod cursor;
pub mod escape;
mod foreign;
mod limits;
mod origin;
mod print;
mod quote;
mod reader;
mod reprint;
mod row;
mod row_toast;
pub mod scalar;
mod table;
mod toast;
mod tuple;
mod type_name;
mod value;
mod withheld;

pub use codec::{Codec, Element, Field};
pub use cursor::OutputCursor;
pub use foreign::{ForeignBatch, ForeignPrinter};
pub use origin::Origin;
pub(crate) use quote::{Within, quote};
pub use reader::RowReader;
pub use row::{Message, MessagePlace, NewRow, OldRow, Op, Row, Stamp, Tids};
pub use scalar::BadValue;
pub use table::{Shape, Table, TableColumn, TableId};
pub use toast::{Toast, recycle};
pub use tuple::is_null;
pub use value::Value;
pub use withheld::{HashKey, KeyDigest, Withheld, Withholding};
