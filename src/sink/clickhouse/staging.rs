//! Makes a staging table with all that the user has added to the table that it is to replace, and
//! puts it in that table's place.

use tracing::warn;

use super::ddl::{Ddl, SEARCH_SETTING, name_aside, successor_name};
use super::definition::{self, Object, ObjectKind, Renames};
use super::inventory::{Column, Existing, Note};
use super::layout::Layout;
use super::sql;
use crate::decode::TableId;
use crate::error::Result;

/// Which of the user's objects a staging table gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Objects {
    All,
    /// No TTL, as the rows will be counted, and no constraint, as they may be older than it.
    BeforeCopy,
    /// No TTL, as the changes that follow the rows may need the large values of expired ones.
    BeforeLoad,
}

impl Objects {
    fn include(self, kind: &ObjectKind) -> bool {
        match kind {
            ObjectKind::Ttl | ObjectKind::ColumnTtl(_) => self == Self::All,
            ObjectKind::Constraint(_) => self != Self::BeforeCopy,
            _ => true,
        }
    }
}

/// The columns of `old` that have another name in `new`, or none.
fn renames(old: &Existing, new: &Existing) -> Renames {
    let name_in_new = |column: &Column| match column.origin {
        Some((attnum, _)) => new.column(attnum),
        None => new.columns.iter().find(|it| it.name == column.name),
    };
    let columns = old.columns.iter().filter(|column| !column.is_extra());
    columns
        .map(|column| (column.name.clone(), name_in_new(column).map(|it| it.name.clone())))
        .filter(|(old, new)| Some(old) != new.as_ref())
        .collect()
}

/// Servers up to 25.8 cannot parse a column's TTL unless its type comes first.
fn typed_clause(object: &Object, table: &Existing) -> String {
    if let ObjectKind::ColumnTtl(name) = &object.kind
        && let Some(column) = table.columns.iter().find(|it| sql::name(&it.name) == *name)
    {
        return object.clause.replacen(name, &format!("{name} {}", column.type_name), 1);
    }
    object.clause.clone()
}

impl Ddl {
    fn objects_of(&self, table: &Existing, renames: &Renames) -> Result<Vec<Object>> {
        let query = format!(
            "SELECT create_table_query FROM system.tables WHERE database = {} AND name = {} FORMAT RawBLOB",
            sql::text(&self.client.url.database),
            sql::text(&table.name)
        );
        let statement = self.client.persist(|_| self.client.run(&query))?;
        let is_extra = |name: &str| table.columns.iter().any(|it| it.name == name && it.is_extra());
        let mut objects =
            definition::objects(&String::from_utf8_lossy(&statement), is_extra, renames);
        // These are walpump's, and follow from the layout.
        objects.retain(|object| match &object.kind {
            ObjectKind::Index(name) => {
                !table.columns.iter().any(|it| it.name == *name && it.is_own())
            }
            _ => !object.clause.ends_with(&format!("` MODIFY SETTING {SEARCH_SETTING}")),
        });
        Ok(objects)
    }

    pub fn create_staging(
        &mut self,
        staging: &str,
        layout: &Layout,
        note: &Note,
        which: Objects,
    ) -> Result<()> {
        let Some((model, _)) = self.inventory.of(layout.owner) else {
            return self.create(staging, layout, note, &[]);
        };
        let objects = self.objects_of(model, &Renames::new())?.into_iter();
        let settings = Vec::from_iter(objects.filter_map(|object| match object.kind {
            ObjectKind::Setting(setting) => Some(setting),
            _ => None,
        }));
        self.create(staging, layout, note, &settings)?;
        self.add_owners_objects(layout.owner, staging, which)
    }

    /// Those that it cannot have are reported only once it replaces the owner's table.
    pub fn add_owners_objects(
        &mut self,
        owner: TableId,
        staging: &str,
        which: Objects,
    ) -> Result<()> {
        let Some((model, _)) = self.inventory.of(owner) else { return Ok(()) };
        self.add_objects(&model.name.clone(), staging, which).map(drop)
    }

    /// Only TTLs and constraints are removed. The others do no harm to the rows.
    fn remove_object(&self, table: &Existing, object: &Object) -> Result<()> {
        let Some(clause) = object.kind.removal() else { return Ok(()) };
        let statement = format!("ALTER TABLE {} {clause}", self.qualified(&table.name));
        self.client.persist(|has_failed| {
            // ClickHouse refuses to remove a TTL twice.
            if !has_failed || self.objects_of(table, &Renames::new())?.contains(object) {
                self.client.run(&statement)?;
            }
            Ok(())
        })
    }

    /// Gives `to` the objects of `from` that it lacks, in place of those that the user has removed
    /// or changed since. Returns those that it cannot have.
    fn add_objects(&mut self, from: &str, to: &str, which: Objects) -> Result<Vec<Object>> {
        let Some((old, new)) = self.inventory.named(from).zip(self.inventory.named(to)) else {
            return Ok(Vec::new());
        };
        let mut wanted = self.objects_of(old, &renames(old, new))?;
        let present = self.objects_of(new, &Renames::new())?;
        for object in present.iter().filter(|it| !wanted.contains(it)) {
            self.remove_object(new, object)?;
        }
        wanted.retain(|it| which.include(&it.kind));
        wanted.retain(|it| it.obstacle.is_some() || !present.contains(it));
        if wanted.is_empty() {
            return Ok(wanted);
        }
        for object in &mut wanted {
            if let ObjectKind::Column(name) = &object.kind
                && new.columns.iter().any(|it| it.name == *name && !it.is_extra())
            {
                object.obstacle = Some("another column now has its name".into());
            }
        }
        let (mut left, mut lost): (Vec<_>, Vec<_>) =
            wanted.into_iter().partition(|it| it.obstacle.is_none());
        // A column's expression may name a later column, so the refused ones get another turn.
        let mut count_before = usize::MAX;
        while left.len() < std::mem::replace(&mut count_before, left.len()) {
            for object in std::mem::take(&mut left) {
                let statement =
                    format!("ALTER TABLE {} {}", self.qualified(to), typed_clause(&object, new));
                if let Err(error) = self.run(&statement) {
                    let obstacle = Some(self.client.confine(error)?.to_string());
                    left.push(Object { obstacle, ..object });
                }
            }
        }
        self.client.persist(|_| self.inventory.refresh(&self.client, &[to]))?;
        lost.append(&mut left);
        Ok(lost)
    }

    pub fn is_empty(&self, table: &str) -> Result<bool> {
        let table = self.qualified(table);
        Ok(self.client.read(&table, &format!("SELECT 1 FROM {table} LIMIT 1"))?.is_empty())
    }

    /// Comes last before `to` replaces `from`, which the user may have altered meanwhile.
    fn hand_over_objects(&mut self, from: &str, to: &str) -> Result<()> {
        for Object { clause, obstacle, .. } in self.add_objects(from, to, Objects::All)? {
            let (table, why) = (self.qualified(from), obstacle.unwrap_or_default());
            warn!(
                "the ClickHouse table {from} is rebuilt without something that was added to it, as {why}. It was: ALTER TABLE {table} {clause}"
            );
        }
        Ok(())
    }

    /// Puts a finished staging table in the place of its owner's table, or under `name` if it has none.
    pub fn promote(&mut self, staging: &str, note: &Note, name: &str) -> Result<()> {
        if let Some(table) = self.inventory.of(note.owner).map(|(table, _)| table.name.clone()) {
            self.hand_over_objects(&table, staging)?;
        }
        self.converge(|ddl| {
            Ok(match ddl.inventory.of(note.owner) {
                Some((_, present)) if present.made == note.made => None,
                Some((table, _)) => Some(ddl.exchange_step(staging, &table.name)),
                None => Some(ddl.rename_step(staging, name)),
            })
        })?;
        self.drop_staging(staging)
    }

    /// Makes a staging table the one that takes the owner's rows. Readers keep the table that they have.
    pub fn make_successor(&mut self, staging: &str, note: &Note) -> Result<()> {
        let name = successor_name(note.owner);
        if self.inventory.successor(note.owner).is_some() {
            return self.promote(staging, note, &name);
        }
        self.drop_predecessor(note.owner)?;
        self.converge(|ddl| {
            Ok(ddl.inventory.named(staging).map(|_| ddl.rename_step(staging, &name)))
        })
    }

    /// Shows readers the owner's successor. `has_history`: the table that they had must not be dropped.
    pub fn publish(&mut self, owner: TableId, has_history: bool) -> Result<()> {
        let name = successor_name(owner);
        let Some(shown) = self.inventory.shown(owner).map(|table| table.name.clone()) else {
            return Ok(());
        };
        self.hand_over_objects(&shown, &name)?;
        self.converge(|ddl| {
            let note = ddl.inventory.named(&shown).and_then(|table| table.note.as_ref());
            Ok(ddl.inventory.successor(owner).and(note).map(|note| {
                match note.has_history == has_history {
                    true => ddl.exchange_step(&name, &shown),
                    false => ddl.comment_step(&shown, &Note { has_history, ..note.clone() }),
                }
            }))
        })?;
        self.drop_predecessor(owner)
    }

    /// Does away with the table that [`Self::publish`] has left under the successor's name.
    pub fn drop_predecessor(&mut self, owner: TableId) -> Result<()> {
        let name = successor_name(owner);
        self.converge(|ddl| {
            let old = ddl.inventory.named(&name).and_then(|table| table.note.as_ref());
            let new = ddl.inventory.of(owner).filter(|(table, _)| table.name != name);
            let Some((old, (new, _))) = old.zip(new) else { return Ok(None) };
            Ok(Some(if !old.has_history {
                ddl.drop_step(&name)?
            } else if !old.is_retired {
                ddl.comment_step(&name, &Note { is_retired: true, ..old.clone() })
            } else {
                let aside = name_aside(&new.name, &format!("__history_{}", old.made / 1000));
                warn!("the rows that {} kept of dropped partitions do not fit its new shape. They are in {aside}", new.name);
                ddl.rename_step(&name, &aside)
            }))
        })
    }
}
