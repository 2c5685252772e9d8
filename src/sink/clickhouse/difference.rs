//! Finds the next step from a table as it is to the layout that it should have.

use super::exact::Edit;
use super::field::Field;
use super::inventory::{Existing, Note};
use super::kind::Kind;
use super::layout::Layout;
use super::names::{EXACT_COLUMN, EXACT_KEY_COLUMN, TID_COLUMN, interim_name};
use super::sql;
use super::tid;

/// What it takes to get from a table to a layout.
pub enum Difference {
    None,
    /// At least this clause of `ALTER TABLE`, after any edit of `_exact`.
    Alter(String, Option<Edit>),
    /// This clause, which gives a `Decimal` more digits. It cannot bring back a value that did not fit.
    Widen {
        clause: String,
        column: String,
    },
    /// This clause, which adds a column of walpump's.
    AddOwn(String),
    /// Adding this field, whose default the caller must work out.
    Add(usize),
    /// `ALTER` cannot convert it exactly, or cannot change a sort key.
    Rebuild,
}

pub fn difference(table: &Existing, note: &Note, layout: &Layout) -> Difference {
    if note.key != layout.key_attnums()
        || note.is_by_tid != layout.is_by_tid()
        || note.is_partitioned != layout.is_partition()
        || table.has_own(EXACT_KEY_COLUMN.0) && !layout.has_exact_key()
    {
        return Difference::Rebuild;
    }
    let (mut modify, mut rename, mut add) = (None, None, None);
    for (index, field) in layout.fields.iter().enumerate() {
        let Some(column) = table.column(field.attnum) else {
            add.get_or_insert(index);
            continue;
        };
        let (is_retyped, is_renamed) =
            (column.type_name != field.type_name(), column.name != field.name);
        if (is_retyped || is_renamed) && layout.key.contains(&index)
            || is_retyped && !can_modify(&column.type_name, field)
            // The type may be the same, but the old values and the default must go.
            || column.rule() != field.rule.as_deref()
        {
            return Difference::Rebuild;
        } else if is_retyped {
            let type_name = field.type_name();
            let clause = format!("MODIFY COLUMN {} {type_name}", sql::name(&column.name));
            modify.get_or_insert(match Kind::of_column(&column.type_name) {
                Some(kind) if kind == field.kind => Difference::Alter(clause, None),
                _ => Difference::Widen { clause, column: column.name.clone() },
            });
        } else if is_renamed {
            // The name may be another column's until that is renamed too.
            let holder = table.columns.iter().find(|it| it.name == field.name);
            let (from, to) = match holder.and_then(|it| Some((it, it.origin.as_ref()?.0))) {
                Some((holder, attnum)) => (&holder.name, interim_name(attnum)),
                None => (&column.name, field.name.clone()),
            };
            let clause = format!("RENAME COLUMN {} TO {}", sql::name(from), sql::name(&to));
            rename.get_or_insert(Difference::Alter(
                clause,
                Some(Edit::Rename { from: from.clone(), to }),
            ));
        }
    }
    let is_dropped = |attnum: i16| !layout.fields.iter().any(|field| field.attnum == attnum);
    let dropped =
        table.columns.iter().find(|it| it.origin.as_ref().is_some_and(|it| is_dropped(it.0)));
    let drop = dropped.map(|column| {
        let clause = format!("DROP COLUMN {}", sql::name(&column.name));
        Difference::Alter(clause, Some(Edit::Drop(column.name.clone())))
    });
    // `ALTER` takes `a.b` for a part of `a`, and would drop it along with that.
    let mut names =
        (table.columns.iter().map(|it| &it.name)).chain(layout.fields.iter().map(|it| &it.name));
    match drop.or(modify).or(rename).or(add_own(table, layout)).or(add.map(Difference::Add)) {
        Some(step)
            if !matches!(step, Difference::AddOwn(_)) && names.any(|name| name.contains('.')) =>
        {
            Difference::Rebuild
        }
        step => step.unwrap_or(Difference::None),
    }
}

/// The next of the columns that a table of 0.1.0 lacks.
fn add_own(table: &Existing, layout: &Layout) -> Option<Difference> {
    let add = |(name, type_name)| {
        (!table.has_own(name)).then(|| format!("ADD COLUMN {name} {type_name}"))
    };
    let key = add(EXACT_KEY_COLUMN).filter(|_| layout.has_exact_key());
    let key = key.map(|add| format!("{add}, MODIFY ORDER BY ({})", layout.sort_key()));
    let tid = (!table.has_own(TID_COLUMN.0)).then(|| format!("ADD COLUMN {}", tid::definition()));
    add(EXACT_COLUMN).or(key).or(tid).map(Difference::AddOwn)
}

/// Whether ClickHouse keeps every value as it is.
fn can_modify(type_name: &str, field: &Field) -> bool {
    let inner = super::kind::unwrap(type_name, "LowCardinality").unwrap_or(type_name);
    let keeps_nulls = field.nullable || !inner.starts_with("Nullable");
    keeps_nulls
        && match (Kind::of_column(type_name), &field.kind) {
            (
                Some(Kind::Decimal { precision: before, scale: old }),
                &Kind::Decimal { precision, scale },
            ) if field.kind != Kind::NUMERIC => scale == old && precision >= before,
            (kind, wanted) => kind.as_ref() == Some(wanted),
        }
}

pub fn add_clause(layout: &Layout, index: usize, default: &str) -> String {
    let place = index
        .checked_sub(1)
        .map_or("FIRST".into(), |it| format!("AFTER {}", sql::name(&layout.fields[it].name)));
    format!("ADD COLUMN {} {place}", layout.fields[index].definition(default))
}
