//! What stays bound as a catalog changes. `tests/it/rules` holds the values against real servers.

use std::sync::Arc;

use super::{Bindings, Rule, Treatment};
use crate::catalog::{
    Catalog, Charset, Column, Database, Object, ObjectId, OutputFunction, Relation, RelationKind,
    ReplicaIdentity, Storage, Type, TypeForm,
};
use crate::decode::{Codec, ForeignBatch, ForeignPrinter, HashKey};
use crate::error::{Error, Result};
use crate::wal::{Major, Oid};

const SCHEMA: Oid = Oid(2200);
const TEXT: Oid = Oid(25);
const VARLENA: Storage = Storage { length: -1, align: 4, by_value: false };
const USERS: Oid = Oid(20_000);
const OTHER: Oid = Oid(20_001);

fn catalog() -> Catalog {
    let mut catalog = Catalog::new(Database {
        oid: Oid(5),
        name: "app".into(),
        major: Major::V18,
        tablespace: Oid(1663),
        charset: Arc::new(Charset::Utf8),
        money_decimals: Default::default(),
        has_current_descriptors: true,
    });
    let form = TypeForm::Base(OutputFunction { library: None, symbol: "textout".into() });
    let text =
        Type { schema: SCHEMA, name: "text".into(), storage: VARLENA, delimiter: b',', form };
    catalog.apply((ObjectId::Type(TEXT), Some(Object::Type(text.into()))));
    catalog.apply((ObjectId::Schema(SCHEMA), Some(Object::Schema("public".into()))));
    catalog
}

/// Makes or alters a table. A column called `-` is a dropped one.
fn define(catalog: &mut Catalog, oid: Oid, name: &str, columns: &str, inherits: &[Oid]) {
    let column = |name: &str| Column {
        name: name.into(),
        type_oid: if name == "-" { Oid::NONE } else { TEXT },
        type_modifier: -1,
        builtin_type_name: None,
        storage: VARLENA,
        nullable: true,
        is_virtual: false,
        missing: None,
    };
    let relation = Relation {
        schema: SCHEMA,
        name: name.into(),
        kind: RelationKind::Table,
        file: None,
        toast_file: None,
        identity: ReplicaIdentity::Full,
        key: Vec::new(),
        key_index: Oid::NONE,
        parent: Oid::NONE,
        rewrite_of: Oid::NONE,
        row_type: Oid::NONE,
        inherits: inherits.into(),
        non_heap_files: Vec::new(),
        columns: columns.split(' ').map(column).collect(),
    };
    catalog.apply((ObjectId::Relation(oid), Some(Object::Relation(relation.into()))));
}

/// Each rule is a pattern and a name, with `#` in front if it is hashed.
fn bound(rules: &[(&str, &str)], key: &str, earlier: &Bindings, catalog: &Catalog) -> Bindings {
    let rule = |&(pattern, name): &(&str, &str)| Rule {
        pattern: pattern.parse().unwrap(),
        column: name.trim_start_matches('#').into(),
        treatment: if name.starts_with('#') { Treatment::Hash } else { Treatment::Exclude },
    };
    let key = Some(HashKey::new(key.as_bytes()));
    let mut bindings = Bindings::with_key(rules.iter().map(rule).collect(), key);
    // As a restart finds them.
    bindings.adopt(&postcard::from_bytes(&postcard::to_stdvec(earlier).unwrap()).unwrap());
    bindings.update_all(catalog);
    bindings
}

fn sent(bindings: &mut Bindings, catalog: &Catalog, oid: Oid) -> String {
    bindings.update(catalog, [oid]);
    let columns = bindings.table(catalog, oid).unwrap().columns.into_iter();
    let names = columns.map(|it| match it.codec {
        Codec::Hashed(..) => format!("#{}", it.name),
        _ => it.name,
    });
    names.collect::<Vec<_>>().join(" ")
}

const RULES: [(&str, &str); 2] = [("public.users", "ssn"), ("public.users", "#email")];

#[test]
fn a_rule_stays_with_what_it_has_matched_and_covers_what_takes_its_name() {
    let catalog = &mut catalog();
    define(catalog, USERS, "users", "id ssn email", &[]);
    let bindings = &mut bound(&RULES, "k", &Bindings::default(), catalog);
    define(catalog, USERS, "people", "id tax mail ssn", &[]);
    assert_eq!(sent(bindings, catalog, USERS), "id #mail");
    define(catalog, USERS, "people", "email tax - old ssn", &[]);
    assert_eq!(sent(bindings, catalog, USERS), "#email");
    define(catalog, OTHER, "users", "email x ssn", &[]);
    assert_eq!(sent(bindings, catalog, OTHER), "#email x");

    let edited = [("public.users", "#ssn"), ("*.*", "x")];
    let bindings = &mut bound(&edited, "k", bindings, catalog);
    assert_eq!(sent(bindings, catalog, USERS), "email #tax #old #ssn");
}

#[test]
fn a_child_takes_the_columns_of_its_parent_by_name_and_keeps_them_when_it_leaves() {
    let catalog = &mut catalog();
    define(catalog, USERS, "users", "id ssn email", &[]);
    let bindings = &mut bound(&RULES, "k", &Bindings::default(), catalog);
    define(catalog, USERS, "users", "id tax mail", &[]);
    define(catalog, OTHER, "child", "mail - id own tax", &[USERS]);
    assert_eq!(sent(bindings, catalog, OTHER), "#mail id own");
    define(catalog, OTHER, "child", "a - id own b", &[]);
    assert_eq!(sent(bindings, catalog, OTHER), "#a id own");
}

#[test]
fn excluding_wins_over_hashing_and_names_match_as_sql_reads_them() {
    let catalog = &mut catalog();
    define(catalog, USERS, "users", "a ssn Mixed mixed Upper", &[]);
    let rules =
        [("*.*", "a"), ("public.u*", "#a"), ("*", " SSN "), ("*", "\"Mixed\""), ("*", "upper")];
    let bindings = &mut bound(&rules, "k", &Bindings::default(), catalog);
    assert_eq!(sent(bindings, catalog, USERS), "mixed Upper");
    let unmatched: Vec<_> = bindings.unmatched().map(|(rule, _)| rule.column.as_str()).collect();
    assert_eq!(unmatched, ["upper"]);
}

#[test]
fn only_tables_whose_output_differs_count_as_changed() {
    let catalog = &mut catalog();
    define(catalog, USERS, "users", "id ssn email", &[]);
    define(catalog, OTHER, "other", "id ssn", &[]);
    let before = bound(&[("*", "ssn"), ("*", "#email")], "k", &Bindings::default(), catalog);
    let changed = |rules: &[_], key| {
        Vec::from_iter(bound(rules, key, &before, catalog).changed_since(&before, catalog))
    };
    let respelled = [("public.users", "#EMAIL"), ("public.*", "ssn")];
    assert_eq!(changed(&respelled, "k"), []);
    assert_eq!(changed(&respelled, "another key"), [USERS]);
    assert_eq!(changed(&RULES, "k"), [OTHER]);
    assert_eq!(changed(&[], "k"), [USERS, OTHER]);
}

/// No extension at hand has an output function that fails on a sound value.
#[test]
fn an_output_functions_error_is_shown_only_for_a_column_without_a_rule() {
    struct Quoting;
    impl ForeignPrinter for Quoting {
        fn print(
            &mut self,
            _: Oid,
            values: &[(&OutputFunction, Storage, &[u8])],
        ) -> Result<Vec<Vec<u8>>> {
            let quote = |(.., datum): &(_, _, &[u8])| Err(Error::permanent(datum.escape_ascii()));
            values.iter().map(quote).collect()
        }
    }
    let catalog = &mut catalog();
    let form = TypeForm::Base(OutputFunction { library: Some("ext".into()), symbol: "out".into() });
    let foreign = Type { form, ..Type::clone(catalog.type_(TEXT).unwrap()) };
    catalog.apply((ObjectId::Type(TEXT), Some(Object::Type(foreign.into()))));
    define(catalog, USERS, "users", "city email", &[]);
    let bindings = bound(&RULES, "k", &Bindings::default(), catalog);
    let table = Arc::new(bindings.table(catalog, USERS).unwrap());
    let is_quoted = [0, 1].map(|column| {
        let mut batch = ForeignBatch::default();
        batch.push(&table, column, None, b"s3cret").unwrap();
        batch.print(&mut Quoting, |_| {}).unwrap_err().to_string().contains("s3cret")
    });
    assert_eq!(is_quoted, [true, false]);
}
