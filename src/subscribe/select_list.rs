//! What to select from the source so that a row's text is what decoding it would give.

use crate::advice::Problem;
use crate::catalog::{Catalog, Column, ObjectId, TypeForm};
use crate::decode::{Table, TableColumn};
use crate::pgwire::quote_ident;
use crate::source::reading::{Select, SourceTable};
use crate::wal::Oid;

/// Whether `table` is the descriptor of what the source has.
pub fn is_same(table: &Table, source: &SourceTable) -> bool {
    let types = table.relation.columns.iter().map(|column| column.type_oid);
    table.relation.file.is_some_and(|file| file.file == source.file)
        && types.eq(source.types.iter().copied())
}

pub fn select_list(catalog: &Catalog, table: &Table) -> Result<Select, Problem> {
    let select = |column: &TableColumn| {
        let type_oid = table.relation.columns[column.attnum as usize - 1].type_oid;
        with_oids(catalog, type_oid, format!("c{}", column.attnum)).ok_or_else(|| {
            let problem = Problem::new(
                "a load cannot read regclass or its kin inside a range or an array of composites",
                "Give the column another type, or leave its table out with --exclude-table",
            );
            problem.of(&table.database, format_args!("column {} of {table}", column.name), None)
        })
    };
    Ok(Select {
        list: table.columns.iter().map(select).collect::<Result<Vec<_>, _>>()?.join(","),
        reads_withheld: table.columns.iter().any(|column| column.codec.withholds()),
        has_ctid: false,
    })
}

/// `regclass` and its kin print as OIDs in the stream, and as names in SQL.
fn with_oids(catalog: &Catalog, type_oid: Oid, value: String) -> Option<String> {
    let prints_name = |id: ObjectId| {
        let ObjectId::Type(oid) = id else { return false };
        matches!(catalog.type_(oid).map(|it| &it.form), Some(TypeForm::Base(output))
            if output.library.is_none() && output.symbol.starts_with("reg"))
    };
    if !catalog.reach(ObjectId::Type(type_oid)).into_iter().any(prints_name) {
        return Some(value);
    }
    match catalog.type_(type_oid)?.form {
        TypeForm::Base(_) => Some(format!("{value}::oid")),
        TypeForm::Domain { base, .. } => with_oids(catalog, base, value),
        TypeForm::Array { element } => (with_oids(catalog, element, String::new())? == "::oid")
            .then(|| format!("{value}::oid[]")),
        TypeForm::Composite { relation } => {
            let fields =
                catalog.relation(relation)?.columns.iter().filter(|field| !field.is_dropped());
            let field = |field: &Column| {
                with_oids(
                    catalog,
                    field.type_oid,
                    format!("({value}).{}", quote_ident(&field.name)),
                )
            };
            let fields = fields.map(field).collect::<Option<Vec<_>>>()?.join(",");
            Some(format!("CASE WHEN num_nulls({value}) = 0 THEN ROW({fields}) END"))
        }
        TypeForm::Enum(_) | TypeForm::Range { .. } | TypeForm::Multirange { .. } => None,
    }
}
