//! The options that choose tables.

use crate::deliver::{Pattern, Selection};

#[derive(clap::Args)]
pub struct TableArgs {
    /// Emit only these tables: schema.table, with * for any text. May be repeated
    #[arg(long, value_name = "PATTERN")]
    table: Vec<Pattern>,
    /// Leave these tables out. May be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude_table: Vec<Pattern>,
}

impl TableArgs {
    pub fn selection(&self) -> Selection {
        Selection { include: self.table.clone(), exclude: self.exclude_table.clone() }
    }
}
