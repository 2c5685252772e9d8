//! What it takes to print a type's values, resolved from the catalog.

use std::sync::Arc;

use foldhash::HashMap;

use super::scalar::Scalar;
use crate::catalog::{Catalog, Column, OutputFunction, Storage, Type, TypeForm};
use crate::wal::Oid;

/// A domain has the codec of its base type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Codec {
    Scalar(Scalar),
    /// The labels, sorted by OID.
    Enum(Arc<[(Oid, String)]>),
    Array(Arc<Element>),
    Range(Arc<Element>),
    /// Of ranges over this element.
    Multirange(Arc<Element>),
    Composite(Arc<[Field]>),
    /// Only the type's own output function can print it.
    Foreign(Arc<OutputFunction>, Storage),
    /// The descriptor lacks this type, or something that it is made of.
    Unknown(Oid),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Element {
    pub codec: Codec,
    pub storage: Storage,
    pub delimiter: u8,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Field {
    /// `None` once the attribute is dropped.
    pub codec: Option<Codec>,
    pub storage: Storage,
}

impl Codec {
    /// Whether a value can hold something that is [`Codec::Foreign`].
    pub fn has_foreign(&self) -> bool {
        match self {
            Self::Foreign(..) => true,
            Self::Scalar(_) | Self::Enum(_) | Self::Unknown(_) => false,
            Self::Array(of) | Self::Range(of) | Self::Multirange(of) => of.codec.has_foreign(),
            Self::Composite(fields) => {
                fields.iter().filter_map(|field| field.codec.as_ref()).any(Self::has_foreign)
            }
        }
    }

    /// Whether every value that was stored under `before` prints as it did then.
    pub(super) fn prints_like(&self, before: &Self) -> bool {
        match (self, before) {
            (Self::Enum(now), Self::Enum(before)) => {
                before.iter().all(|label| now.binary_search(label).is_ok())
            }
            (Self::Array(now), Self::Array(before))
            | (Self::Range(now), Self::Range(before))
            | (Self::Multirange(now), Self::Multirange(before)) => {
                (now.storage, now.delimiter) == (before.storage, before.delimiter)
                    && now.codec.prints_like(&before.codec)
            }
            (Self::Composite(now), Self::Composite(before)) => {
                now.split_at_checked(before.len()).is_some_and(|(kept, added)| {
                    kept.iter().zip(before.iter()).all(|(now, before)| now.prints_like(before))
                        && added.iter().all(|field| field.codec.is_none())
                })
            }
            _ => self == before,
        }
    }
}

impl Field {
    fn prints_like(&self, before: &Self) -> bool {
        self.storage == before.storage
            && match (&self.codec, &before.codec) {
                (Some(now), Some(before)) => now.prints_like(before),
                (now, before) => now == before,
            }
    }
}

/// Resolves each type once, however many columns and fields have it.
pub(super) struct Resolver<'a> {
    catalog: &'a Catalog,
    resolved: HashMap<Oid, Codec>,
}

impl<'a> Resolver<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, resolved: HashMap::default() }
    }

    pub fn codec(&mut self, oid: Oid) -> Codec {
        if let Some(codec) = self.resolved.get(&oid) {
            return codec.clone();
        }
        // What a type that contains itself finds, so that a damaged catalog cannot loop.
        self.resolved.insert(oid, Codec::Unknown(oid));
        let codec = self.catalog.type_(oid).and_then(|type_| self.resolve(type_));
        let codec = codec.unwrap_or(Codec::Unknown(oid));
        self.resolved.insert(oid, codec.clone());
        codec
    }

    fn resolve(&mut self, type_: &Type) -> Option<Codec> {
        Some(match &type_.form {
            TypeForm::Base(output) => match Scalar::from_symbol(&output.symbol) {
                Some(scalar) if output.library.is_none() => {
                    Codec::Scalar(scalar.on_major(self.catalog.database.major))
                }
                _ => Codec::Foreign(Arc::new(output.clone()), type_.storage),
            },
            TypeForm::Enum(labels) => {
                let mut labels = labels.clone();
                labels.sort();
                Codec::Enum(labels.into())
            }
            TypeForm::Domain { base, .. } => self.codec(*base),
            TypeForm::Array { element } => Codec::Array(self.element(*element)?),
            TypeForm::Range { subtype } => Codec::Range(self.element(*subtype)?),
            TypeForm::Multirange { range } => match self.codec(*range) {
                Codec::Range(element) => Codec::Multirange(element),
                _ => return None,
            },
            TypeForm::Composite { relation } => {
                let columns = &self.catalog.relation(*relation)?.columns;
                Codec::Composite(columns.iter().map(|column| self.field(column)).collect())
            }
        })
    }

    fn element(&mut self, oid: Oid) -> Option<Arc<Element>> {
        let Type { storage, delimiter, .. } = **self.catalog.type_(oid)?;
        Some(Arc::new(Element { codec: self.codec(oid), storage, delimiter }))
    }

    fn field(&mut self, column: &Column) -> Field {
        let codec = (!column.is_dropped()).then(|| self.codec(column.type_oid));
        Field { codec, storage: column.storage }
    }
}
