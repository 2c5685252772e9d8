//! What it takes to print a type's values, resolved from the catalog.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::limits::MAX_NESTING;
use super::scalar::Scalar;
use super::withheld::{HashKey, RuleDigest, Withheld, Withholding};
use crate::catalog::{Catalog, Column, MoneyDecimals, OutputFunction, Storage, Type, TypeForm};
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
    /// It lies inside more containers than a value that can be printed has.
    TooDeep,
    /// It prints as the hash of the inner codec's text.
    Hashed(Arc<Codec>, HashKey),
    /// A composite's field that prints as NULL. A table's excluded column has no codec at all.
    Excluded,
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
    has_foreign: bool,
    rule: Option<RuleDigest>,
    needs_reprint: bool,
}

/// Pairs of composites that have been compared. Fields share their types, so a walk down every
/// field would take time exponential in the depth.
pub(super) type Compared = HashSet<(*const [Field], *const [Field])>;

impl Codec {
    /// Whether a value can hold something that is [`Codec::Foreign`].
    pub fn has_foreign(&self) -> bool {
        match self {
            Self::Foreign(..) => true,
            Self::Scalar(_) | Self::Enum(_) | Self::Unknown(_) | Self::TooDeep | Self::Excluded => {
                false
            }
            Self::Hashed(inner, _) => inner.has_foreign(),
            Self::Array(of) | Self::Range(of) | Self::Multirange(of) => of.codec.has_foreign(),
            Self::Composite(fields) => fields.iter().any(|field| field.has_foreign),
        }
    }

    /// Whether a rule hashes or excludes some part of a value.
    pub fn withholds(&self) -> bool {
        match self.innermost_element() {
            Self::Hashed(..) | Self::Excluded => true,
            Self::Composite(fields) => fields.iter().any(|field| field.rule.is_some()),
            _ => false,
        }
    }

    /// What is withheld and under which key, if anything is.
    pub fn rule(&self) -> Option<RuleDigest> {
        match self.innermost_element() {
            Self::Hashed(inner, key) => Some(RuleDigest::hashed(key, inner.rule())),
            Self::Excluded => Some(RuleDigest::EXCLUDED),
            Self::Composite(fields) => RuleDigest::of_fields(fields.iter().map(|it| it.rule)),
            _ => None,
        }
    }

    /// Whether the source's text of a value can differ from what this codec prints.
    #[inline]
    pub(super) fn needs_reprint(&self) -> bool {
        match self.innermost_element() {
            Self::Hashed(..) | Self::Excluded => true,
            Self::Scalar(Scalar::Money(decimals)) => *decimals != MoneyDecimals::C_LOCALE,
            Self::Composite(fields) => fields.iter().any(|field| field.needs_reprint),
            _ => false,
        }
    }

    /// What is inside all arrays and ranges.
    #[inline]
    fn innermost_element(&self) -> &Self {
        let mut codec = self;
        while let Self::Array(of) | Self::Range(of) | Self::Multirange(of) = codec {
            codec = &of.codec;
        }
        codec
    }

    /// Whether every value that was stored under `before` prints as it did then.
    pub(super) fn prints_like(&self, before: &Self, compared: &mut Compared) -> bool {
        match (self, before) {
            (Self::Enum(now), Self::Enum(before)) => {
                before.iter().all(|label| now.binary_search(label).is_ok())
            }
            (Self::Array(now), Self::Array(before))
            | (Self::Range(now), Self::Range(before))
            | (Self::Multirange(now), Self::Multirange(before)) => {
                (now.storage, now.delimiter) == (before.storage, before.delimiter)
                    && now.codec.prints_like(&before.codec, compared)
            }
            (Self::Composite(now), Self::Composite(before)) => {
                // A difference ends the whole comparison, so a pair that comes again was alike.
                if !compared.insert((Arc::as_ptr(now), Arc::as_ptr(before))) {
                    return true;
                }
                now.split_at_checked(before.len()).is_some_and(|(kept, added)| {
                    let mut pairs = kept.iter().zip(before.iter());
                    pairs.all(|(now, before)| now.prints_like(before, compared))
                        && added.iter().all(|field| field.codec.is_none())
                })
            }
            (Self::Hashed(now, key), Self::Hashed(before, old_key)) => {
                key == old_key && now.prints_like(before, compared)
            }
            _ => self == before,
        }
    }
}

impl Field {
    fn prints_like(&self, before: &Self, compared: &mut Compared) -> bool {
        self.storage == before.storage
            && match (&self.codec, &before.codec) {
                (Some(now), Some(before)) => now.prints_like(before, compared),
                (now, before) => now == before,
            }
    }
}

/// Resolves each type once for each depth, however many columns and fields have it.
pub(super) struct Resolver<'a> {
    catalog: &'a Catalog,
    withholding: &'a Withholding<'a>,
    resolved: HashMap<(Oid, usize), Codec>,
}

impl<'a> Resolver<'a> {
    pub fn new(catalog: &'a Catalog, withholding: &'a Withholding<'a>) -> Self {
        Self { catalog, withholding, resolved: HashMap::default() }
    }

    /// The codec of a relation's column, under the rule that it has, if any.
    pub fn column(&mut self, relation: Oid, attnum: i16, column: &Column, depth: usize) -> Codec {
        match (self.withholding)(relation, attnum) {
            None => self.codec(column.type_oid, depth),
            Some(Withheld::Excluded) => Codec::Excluded,
            Some(Withheld::Hashed(key)) => {
                Codec::Hashed(Arc::new(self.codec(column.type_oid, depth)), key)
            }
        }
    }

    /// `depth` counts the containers around it. Its bound also ends a type that contains itself.
    fn codec(&mut self, oid: Oid, depth: usize) -> Codec {
        if depth > MAX_NESTING {
            return Codec::TooDeep;
        } else if let Some(codec) = self.resolved.get(&(oid, depth)) {
            return codec.clone();
        }
        let base = self.catalog.base_type(oid);
        let codec = self.catalog.type_(base).and_then(|type_| self.resolve(type_, depth));
        let codec = codec.unwrap_or(Codec::Unknown(base));
        self.resolved.insert((oid, depth), codec.clone());
        codec
    }

    fn resolve(&mut self, type_: &Type, depth: usize) -> Option<Codec> {
        Some(match &type_.form {
            TypeForm::Base(output) => match Scalar::of(output) {
                Some(Scalar::Money(_)) => {
                    Codec::Scalar(Scalar::Money(self.catalog.database.money_decimals))
                }
                Some(scalar) => Codec::Scalar(scalar.on_major(self.catalog.database.major)),
                None => Codec::Foreign(Arc::new(output.clone()), type_.storage),
            },
            TypeForm::Enum(labels) => {
                let mut labels = labels.clone();
                labels.sort();
                Codec::Enum(labels.into())
            }
            // One that is its own base.
            TypeForm::Domain { .. } => return None,
            TypeForm::Array { element } => Codec::Array(self.element(*element, depth)?),
            TypeForm::Range { subtype } => Codec::Range(self.element(*subtype, depth)?),
            TypeForm::Multirange { range } => match self.catalog.type_(*range)?.form {
                TypeForm::Range { subtype } => Codec::Multirange(self.element(subtype, depth)?),
                _ => return None,
            },
            TypeForm::Composite { relation } => {
                let columns = self.catalog.relation(*relation)?.columns.iter().zip(1..=i16::MAX);
                let field = |(column, attnum)| self.field(*relation, attnum, column, depth);
                Codec::Composite(columns.map(field).collect())
            }
        })
    }

    fn element(&mut self, oid: Oid, depth: usize) -> Option<Arc<Element>> {
        let Type { storage, delimiter, .. } = **self.catalog.type_(oid)?;
        Some(Arc::new(Element { codec: self.codec(oid, depth + 1), storage, delimiter }))
    }

    fn field(&mut self, relation: Oid, attnum: i16, column: &Column, depth: usize) -> Field {
        let codec =
            (!column.is_dropped()).then(|| self.column(relation, attnum, column, depth + 1));
        let [has_foreign, needs_reprint] =
            [Codec::has_foreign, Codec::needs_reprint].map(|test| codec.as_ref().is_some_and(test));
        let rule = codec.as_ref().and_then(Codec::rule);
        Field { codec, storage: column.storage, has_foreign, rule, needs_reprint }
    }
}
