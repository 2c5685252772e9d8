//! How a value differs from an earlier one, found and written at the cost of that difference.
//!
//! Whatever has an entry for each table is an [`OrdMap`] or an [`OrdSet`]. A clone of one shares its
//! nodes, and a comparison passes over the nodes that are still shared.

use std::collections::BTreeMap;

use imbl::{OrdMap, OrdSet, ordmap, ordset};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// `None`: the bytes are no delta of this value.
pub type Applied = Option<()>;

pub trait Delta {
    /// Appends what [`Delta::apply`] needs to make this of `old`.
    fn write(&self, old: &Self, out: &mut Vec<u8>);

    /// Takes one delta off `input`.
    fn apply(&mut self, input: &mut &[u8]) -> Applied;
}

pub fn put(value: &impl Serialize, out: &mut Vec<u8>) {
    postcard::to_io(value, out).expect("stored values are plain data");
}

pub fn take<T: DeserializeOwned>(input: &mut &[u8]) -> Option<T> {
    let value;
    (value, *input) = postcard::take_from_bytes(input).ok()?;
    Some(value)
}

/// Implements [`Delta`] for a struct, as the numbers and the deltas of its changed fields. The numbers
/// are stored, so a field keeps its own. One that is written `whole` is replaced, and one that is
/// written `in_part` has a delta of its own.
macro_rules! delta_by_field {
    ($type:ty { $($number:literal: $field:ident $how:ident,)* } $(never_stored: $unstored:ident)?) => {
        impl $crate::delta::Delta for $type {
            fn write(&self, old: &Self, out: &mut Vec<u8>) {
                // A field that is not listed fails to compile.
                let Self { $($field,)* $($unstored: _)? } = self;
                $(if *$field != old.$field {
                    out.push($number);
                    $crate::delta::$how::write($field, &old.$field, out);
                })*
                out.push(0);
            }

            fn apply(&mut self, input: &mut &[u8]) -> $crate::delta::Applied {
                loop {
                    match $crate::delta::take::<u8>(input)? {
                        0 => return Some(()),
                        $($number => $crate::delta::$how::apply(&mut self.$field, input)?,)*
                        _ => return None,
                    }
                }
            }
        }
    };
}
pub(crate) use delta_by_field;

pub(crate) mod whole {
    use super::{Applied, DeserializeOwned, Serialize, put, take};

    pub fn write<T: Serialize>(new: &T, _old: &T, out: &mut Vec<u8>) {
        put(new, out);
    }

    pub fn apply<T: DeserializeOwned>(value: &mut T, input: &mut &[u8]) -> Applied {
        take(input).map(|new| *value = new)
    }
}

pub(crate) mod in_part {
    use super::{Applied, Delta};

    pub fn write<T: Delta>(new: &T, old: &T, out: &mut Vec<u8>) {
        new.write(old, out);
    }

    pub fn apply<T: Delta>(value: &mut T, input: &mut &[u8]) -> Applied {
        value.apply(input)
    }
}

/// The entries that differ, each with its new value, or `None` if it is gone.
pub fn changed_entries<'a, K: Ord, V: PartialEq>(
    old: &'a OrdMap<K, V>,
    new: &'a OrdMap<K, V>,
) -> impl Iterator<Item = (&'a K, Option<&'a V>)> {
    old.diff(new).map(|item| match item {
        ordmap::DiffItem::Add(key, value) | ordmap::DiffItem::Update { new: (key, value), .. } => {
            (key, Some(value))
        }
        ordmap::DiffItem::Remove(key, _) => (key, None),
    })
}

pub fn set_entry<K: Ord + Clone, V: Clone>(map: &mut OrdMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

/// Removes the entries that `keep` refuses. The others stay shared.
pub fn retain<K: Ord + Clone, V: Clone>(map: &mut OrdMap<K, V>, keep: impl Fn(&K, &V) -> bool) {
    for (key, _) in map.clone().iter().filter(|(key, value)| !keep(key, value)) {
        map.remove(key);
    }
}

impl<K, V> Delta for OrdMap<K, V>
where
    K: Ord + Clone + Serialize + DeserializeOwned,
    V: PartialEq + Clone + Serialize + DeserializeOwned,
{
    fn write(&self, old: &Self, out: &mut Vec<u8>) {
        put(&Vec::from_iter(changed_entries(old, self)), out);
    }

    fn apply(&mut self, input: &mut &[u8]) -> Applied {
        let changes: Vec<_> = take(input)?;
        changes.into_iter().for_each(|(key, value)| set_entry(self, key, value));
        Some(())
    }
}

impl<K: Ord + Clone + Serialize + DeserializeOwned> Delta for OrdSet<K> {
    fn write(&self, old: &Self, out: &mut Vec<u8>) {
        let changes = old.diff(self).map(|item| match item {
            ordset::DiffItem::Add(key) => (key, true),
            ordset::DiffItem::Remove(key) => (key, false),
        });
        put(&Vec::from_iter(changes), out);
    }

    fn apply(&mut self, input: &mut &[u8]) -> Applied {
        for (key, is_member) in take::<Vec<_>>(input)? {
            _ = if is_member { self.insert(key) } else { self.remove(&key) };
        }
        Some(())
    }
}

impl<T: Delta + Serialize + DeserializeOwned> Delta for Option<T> {
    fn write(&self, old: &Self, out: &mut Vec<u8>) {
        put(&(self.is_some() && old.is_some()), out);
        match (self, old) {
            (Some(new), Some(old)) => new.write(old, out),
            _ => put(self, out),
        }
    }

    fn apply(&mut self, input: &mut &[u8]) -> Applied {
        if take(input)? { self.as_mut()?.apply(input) } else { whole::apply(self, input) }
    }
}

/// For a few large values, whose keys seldom change.
impl<K, V> Delta for BTreeMap<K, V>
where
    K: Ord + Serialize + DeserializeOwned,
    V: Delta + Serialize + DeserializeOwned,
{
    fn write(&self, old: &Self, out: &mut Vec<u8>) {
        let has_same_keys = self.keys().eq(old.keys());
        put(&has_same_keys, out);
        match has_same_keys {
            true => self.values().zip(old.values()).for_each(|(new, old)| new.write(old, out)),
            false => put(self, out),
        }
    }

    fn apply(&mut self, input: &mut &[u8]) -> Applied {
        match take(input)? {
            true => self.values_mut().try_for_each(|value| value.apply(input)),
            false => whole::apply(self, input),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// A difference that was passed over would be missing after a restart, so this does not use
        /// the maps' own comparison.
        #[test]
        fn deltas_add_up_to_the_value(
            size in 0..5000u32,
            rounds in prop::collection::vec(
                prop::collection::vec((0..5000u32, 1..40u32, any::<Option<u8>>()), 0..6),
                1..8,
            ),
        ) {
            let mut model = BTreeMap::from_iter((0..size).step_by(2).map(|key| (key, 0u8)));
            let mut map: OrdMap<u32, u8> = model.clone().into_iter().collect();
            let mut read_back = map.clone();
            for runs in rounds {
                let (old, mut bytes) = (map.clone(), Vec::new());
                for (first, length, value) in runs {
                    for key in first..first + length {
                        set_entry(&mut map, key, value);
                        model.remove(&key);
                        model.extend(value.map(|value| (key, value)));
                    }
                }
                prop_assert_eq!(map == old, map.iter().eq(old.iter()));
                map.write(&old, &mut bytes);
                read_back.apply(&mut &bytes[..]).unwrap();
                prop_assert!(read_back.iter().eq(model.iter()));
            }
        }
    }

    #[test]
    fn a_change_to_a_large_map_is_found_without_reading_the_rest() {
        #[derive(Clone)]
        struct Counted<'a>(&'a Cell<usize>);
        impl PartialEq for Counted<'_> {
            fn eq(&self, _: &Self) -> bool {
                self.0.update(|count| count + 1);
                true
            }
        }
        let compared = Cell::new(0);
        let old: OrdMap<u32, Counted> =
            (0..100_000u32).map(|key| (2 * key, Counted(&compared))).collect();
        let mut new = old.clone();
        new.insert(777, Counted(&compared));
        new.remove(&100_000);
        assert_eq!(changed_entries(&old, &new).count(), 2);
        assert!(compared.get() < 500, "{compared:?}");
    }
}
