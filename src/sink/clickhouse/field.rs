//! One column in ClickHouse. Its type follows from the source's schema and the settings.

use super::calendar::{ServerYears, Years};
use super::cell::Way;
use super::inventory::Column;
use super::kind::Kind;
use super::names::{column_name, is_walpumps};
use super::settings::TypeSetting;
use super::sql;
use super::style::{Notation, Style};
use crate::decode::scalar::Scalar;
use crate::decode::{Codec, TableColumn};

/// In a column's comment, after its type: 0.1.0 did not make it.
const EXACT_MARK: &str = " exact";
/// It is kept with the column, as an upgrade of the server must not change how a key is stored.
const ALL_YEARS_MARK: &str = " in all years";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    /// The owner's number for the column.
    pub attnum: i16,
    /// In ClickHouse.
    pub name: String,
    /// Its place in the columns of the table that rows come from.
    pub column: usize,
    pub kind: Kind,
    pub style: Style,
    /// What its comment says of its type.
    origin: String,
    /// The operator chose the type.
    pub is_chosen: bool,
    pub is_low_cardinality: bool,
    /// The digest of the rule that hashes its values, or withholds a part of them.
    pub rule: Option<String>,
    pub nullable: bool,
    pub way: Way,
}

/// What a field depends on, besides its source column.
pub struct Circumstances<'a> {
    pub chosen: Option<&'a TypeSetting>,
    /// The column that it has in ClickHouse.
    pub existing: Option<&'a Column>,
    /// The table is loaded anew, so it need not keep what an older walpump or server gave it.
    pub starts_afresh: bool,
    pub is_key: bool,
    pub years: ServerYears,
}

/// Whether 0.1.0 made the column.
pub fn is_released(column: &Column) -> bool {
    column.origin.as_ref().is_some_and(|(_, origin)| !origin.contains(EXACT_MARK))
}

pub fn years_of(column: &Column) -> Years {
    let has_all = column.origin.as_ref().is_some_and(|it| it.1.contains(ALL_YEARS_MARK));
    if has_all { Years::All } else { Years::Few }
}

/// 0.1.0 had the type of a plain `numeric` only for `numeric(76, 20)`, which prints all its zeros.
pub fn notation_of(codec: &Codec, kind: &Kind, is_released: bool) -> Notation {
    match Notation::between(codec, kind) {
        Notation::Trimmed if is_released => Notation::Plain,
        notation => notation,
    }
}

/// The type of a column that 0.1.0 made as text: because of its source type, which is still the
/// same, or because a value did not fit.
fn released_text(existing: &Column, column: &TableColumn, natural: &Kind) -> Option<Kind> {
    let kind = Kind::of_column(&existing.type_name).filter(|it| *it.element() == Kind::String)?;
    let element = if let Codec::Array(it) = &column.codec { &it.codec } else { &column.codec };
    let was_text = match (element, natural.element()) {
        (Codec::Scalar(_), Kind::Decimal { precision, scale }) => {
            !column.type_name.starts_with(&format!("numeric({precision},{scale})"))
        }
        (Codec::Scalar(scalar), _) => matches!(scalar, Scalar::Extension(_)),
        _ => true,
    };
    let had_misfit = existing.origin.as_ref()?.1 == natural.to_string();
    let has_same_shape = kind == Kind::String || matches!(natural, Kind::Array(_));
    (is_released(existing) && has_same_shape && (was_text || had_misfit)).then_some(kind)
}

impl Field {
    /// `index` is the column's place in the table that rows come from.
    pub fn new(column: &TableColumn, index: usize, circumstances: Circumstances<'_>) -> Self {
        let Circumstances { chosen, existing, starts_afresh, is_key, years } = circumstances;
        let (natural, kept) =
            (Kind::natural(&column.codec, column.modifier), existing.filter(|_| !starts_afresh));
        let kind = (chosen.map(|it| it.kind.clone()))
            .or_else(|| released_text(kept?, column, &natural))
            .unwrap_or_else(|| natural.clone());
        let name = match kept {
            Some(it) if is_released(it) && it.name == column.name && !is_walpumps(&it.name) => {
                it.name.clone()
            }
            _ => column_name(&column.name),
        };
        let kept = kept.filter(|it| Kind::of_column(&it.type_name).as_ref() == Some(&kind));
        let released = kept.filter(|it| is_released(it));
        let years = kept.map(years_of).unwrap_or(match kind.element() {
            Kind::Date32 => years.date,
            Kind::DateTime64 => years.timestamp,
            _ => Years::Few,
        });
        let origin = match (released, years) {
            (Some(_), _) if chosen.is_none() => natural.to_string(),
            (Some(_), _) => kind.to_string(),
            (None, Years::Few) => format!("{kind}{EXACT_MARK}"),
            (None, Years::All) => format!("{kind}{EXACT_MARK}{ALL_YEARS_MARK}"),
        };
        let is_unusual = kind != natural && kind != Kind::String;
        // Older versions of rows may hold nulls, so a column that has been nullable stays so. In a key
        // they can only stand for a value such as NaN.
        let keeps_nulls = existing.is_some_and(Column::is_nullable)
            && (!is_key || is_unusual || matches!(kind, Kind::Decimal { .. }));
        let is_enum = matches!(column.codec, Codec::Enum(_)) && released.is_none();
        Self {
            attnum: column.attnum,
            name,
            column: index,
            nullable: (column.nullable || keeps_nulls) && kind.can_be_nullable(),
            style: Style {
                notation: notation_of(&column.codec, &kind, released.is_some()),
                years,
                checks_spelling: is_unusual && released.is_none(),
            },
            way: Way::between(&column.codec, &kind),
            is_chosen: chosen.is_some(),
            is_low_cardinality: chosen.map_or(is_enum, |it| it.is_low_cardinality),
            rule: column.codec.rule().map(|digest| digest.to_string()),
            kind,
            origin,
        }
    }

    /// Whether some value would need its text kept beside it.
    pub fn can_be_inexact(&self) -> bool {
        self.kind != Kind::String && !matches!(self.way, Way::SameBytes | Way::Uuid)
    }

    /// The type in a block.
    pub fn sent_type(&self) -> String {
        if self.nullable { format!("Nullable({})", self.kind) } else { self.kind.to_string() }
    }

    pub fn type_name(&self) -> String {
        if self.is_low_cardinality {
            format!("LowCardinality({})", self.sent_type())
        } else {
            self.sent_type()
        }
    }

    /// `default` is an expression, or empty.
    pub fn definition(&self, default: &str) -> String {
        let default =
            if default.is_empty() { String::new() } else { format!(" DEFAULT {default}") };
        let comment = Column::comment(self.attnum, &self.origin, self.rule.as_deref());
        format!("{} {}{default} COMMENT {comment}", sql::name(&self.name), self.type_name())
    }
}
