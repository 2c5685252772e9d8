//! Spares a load when a column goes from `timestamp` to `timestamptz`, or back, with no rewrite.
//!
//! Its stored values then print in another way, but are the same `DateTime64`.

use std::sync::Arc;

use super::exact::entry_text;
use super::kind::Kind;
use super::names::EXACT_COLUMN;
use super::replica::ClickHouse;
use crate::decode::scalar::Scalar;
use crate::decode::{Codec, Table};
use crate::error::Result;

fn is_timestamp(codec: &Codec) -> bool {
    matches!(codec, Codec::Scalar(Scalar::Timestamp | Scalar::Timestamptz))
}

impl ClickHouse {
    /// Whether only the zones of timestamps differ, and ClickHouse has none of those as text.
    pub(super) fn only_zones_differ(&mut self, old: &Arc<Table>, new: &Table) -> Result<bool> {
        let mut rezoned = Table::clone(old);
        for column in rezoned.columns.iter_mut().filter(|it| is_timestamp(&it.codec)) {
            let now = new.columns.iter().find(|it| it.attnum == column.attnum);
            if let Some(now) = now.filter(|it| is_timestamp(&it.codec)) {
                column.codec = now.codec.clone();
            }
        }
        let layout = self.try_plan(old).ok().filter(|_| new.prints_old_rows_like(&rezoned));
        let Some(layout) = layout else { return Ok(false) };
        self.settle(layout.owner)?;
        let Some((table, _)) = self.ddl.inventory.of(layout.owner) else { return Ok(true) };
        let fields = layout.fields.iter();
        let fields =
            fields.filter(|it| old.columns[it.column].codec != rezoned.columns[it.column].codec);
        let (exact, name) = (EXACT_COLUMN.0, self.ddl.qualified(&table.name));
        for column in fields.filter_map(|field| table.column(field.attnum)) {
            // The infinities print alike.
            let (rows, text) = (layout.own_rows(), entry_text(&column.name));
            let has_text = format!("{rows} AND {text} NOT LIKE '%infinity'");
            if Kind::of_column(&column.type_name) != Some(Kind::DateTime64)
                || table.has_own(exact) && self.ddl.may_have_rows(&name, &has_text)?
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
