//! The state that the log's entries add up to, and what a boundary needs read on top of it.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::{Blindness, Catalog, Change, Entry, Event, Object, ObjectId, RelationKind};
use crate::pump::{Boundary, BoundaryKind, Changes};
use crate::savepoint;
use crate::wal::{Lsn, Oid, Xid};

/// What to read from the shadow.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    /// Reported only if they are tables.
    pub tables: Vec<Oid>,
    /// Always reported, as gone if need be.
    pub objects: Vec<ObjectId>,
    /// Enum labels, whose types are reported.
    pub labels: Vec<Oid>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Need {
    Nothing,
    Read(Wanted),
    Everything,
}

#[derive(Clone, Debug)]
pub struct Followed {
    pub catalog: Catalog,
    pub horizon: Xid,
    pub start: Option<Lsn>,
    pub blindness: Option<Blindness>,
    pub dropped: bool,
}

impl Followed {
    /// Whether all its descriptors are to be read afresh.
    pub fn is_stale(&self) -> bool {
        !self.dropped
            && (self.blindness.is_some() || !self.catalog.database.has_current_descriptors)
    }
}

/// The entries of one open transaction tree.
#[derive(Clone, Debug, Default)]
struct DescriptorTimeline {
    entries: Vec<Entry>,
    latest: HashMap<ObjectId, Option<Object>>,
    fenced: bool,
}

impl DescriptorTimeline {
    fn push(&mut self, entry: Entry) {
        match &entry.event {
            Event::Command { own, .. } => self.latest.extend(own.iter().cloned()),
            _ => self.fenced = true,
        }
        self.entries.push(entry);
    }

    /// Goes back to the committed object. If the tree did change it, its commit reads it again.
    fn forget(&mut self, database: Oid, id: ObjectId) {
        if self.entries[0].database == database && self.latest.remove(&id).is_some() {
            for entry in &mut self.entries {
                if let Event::Command { own, .. } = &mut entry.event {
                    own.retain(|change| change.0 != id);
                }
            }
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Catalogs {
    pub databases: BTreeMap<Oid, Followed>,
    timelines: HashMap<Xid, DescriptorTimeline>,
}

impl Catalogs {
    pub fn apply(&mut self, entry: Entry) {
        if let Event::Attach { database, horizon, .. } = &entry.event {
            let (catalog, horizon) = (Catalog::new(database.clone()), *horizon);
            let new = Followed { catalog, horizon, start: None, blindness: None, dropped: false };
            self.databases.insert(entry.database, new);
        }
        let database = entry.database;
        let Some(followed) = self.databases.get_mut(&database) else { return };
        match entry.event {
            Event::Covered | Event::OpenAtSegment { .. } | Event::Origins(_) => {}
            Event::Attach { objects, .. } => self.commit(database, objects),
            Event::Start { from } => followed.start = Some(from),
            Event::Command { top, xid, own, discovered } => {
                self.commit(database, discovered);
                let event = Event::Command { top, xid, own, discovered: Vec::new() };
                self.timelines.entry(top).or_default().push(Entry { event, ..entry });
            }
            Event::Fenced { top, .. } => self.timelines.entry(top).or_default().push(entry),
            Event::Abort { top, xid } => self.abort(top, xid),
            Event::Commit { top, changes, .. } => {
                if !top.is_some() {
                    followed.blindness = None;
                }
                for entry in self.take_timeline(top) {
                    if let Event::Command { own, .. } = entry.event {
                        self.commit(database, own);
                    }
                }
                self.commit(database, changes);
            }
            Event::Blind { top, mut blindness } => {
                self.timelines.remove(&top);
                if let Some(earlier) = followed.blindness.take() {
                    let both = blindness.relations.zip(earlier.relations);
                    blindness.relations = both.map(|(new, old)| [new, old].concat());
                }
                followed.blindness = Some(blindness);
            }
            Event::Moved(database) => followed.catalog.database = database,
            Event::Dropped => followed.dropped = true,
            Event::Detached => {
                self.databases.remove(&entry.database);
                self.timelines.retain(|_, it| it.entries[0].database != entry.database);
            }
        }
    }

    /// Changes the committed state, which outdates what open timelines have of the same objects.
    /// A timeline can have an object that its tree holds no lock on, as after a `ROLLBACK TO`.
    pub fn commit(&mut self, database: Oid, changes: Vec<Change>) {
        let catalog = &mut self.databases.get_mut(&database).expect("it is attached").catalog;
        for change @ (id, _) in changes {
            if catalog.apply(change).is_some_and(|before| catalog.get(id) != Some(&before)) {
                self.timelines.values_mut().for_each(|timeline| timeline.forget(database, id));
            }
        }
    }

    fn abort(&mut self, top: Xid, aborted: Xid) {
        let mut entries = self.take_timeline(top);
        savepoint::roll_back(&mut entries, aborted, |entry| match entry.event {
            Event::Command { xid, .. } | Event::Fenced { xid, .. } => xid,
            _ => top,
        });
        entries.into_iter().for_each(|entry| self.timelines.entry(top).or_default().push(entry));
    }

    pub fn has_timeline(&self, top: Xid) -> bool {
        self.timelines.contains_key(&top)
    }

    pub fn is_fenced(&self, top: Xid) -> bool {
        self.timelines.get(&top).is_some_and(|timeline| timeline.fenced)
    }

    /// What the commands of the open tree of `top` have changed.
    pub fn own_changes(&self, top: Xid) -> impl Iterator<Item = &Change> + Clone {
        let entries = self.timelines.get(&top).into_iter().flat_map(|it| &it.entries);
        entries.flat_map(|entry| match &entry.event {
            Event::Command { own, .. } => &own[..],
            _ => &[],
        })
    }

    pub fn take_timeline(&mut self, top: Xid) -> Vec<Entry> {
        self.timelines.remove(&top).unwrap_or_default().entries
    }

    /// Entries that add up to this state.
    pub fn restate(&self, at: Lsn) -> Vec<Entry> {
        let mut entries = Vec::new();
        for (&oid, followed) in &self.databases {
            let objects = followed.catalog.objects().map(|(id, object)| (id, Some(object.clone())));
            let (database, horizon) = (followed.catalog.database.clone(), followed.horizon);
            let blind = |blindness| Event::Blind { top: Xid::NONE, blindness };
            let events = [
                Some(Event::Attach { database, horizon, objects: objects.collect() }),
                followed.start.map(|from| Event::Start { from }),
                followed.blindness.clone().map(blind),
                followed.dropped.then_some(Event::Dropped),
            ];
            entries.extend(events.into_iter().flatten().map(|event| Entry {
                at,
                database: oid,
                event,
            }));
        }
        entries.extend(self.timelines.values().flat_map(|timeline| timeline.entries.clone()));
        entries
    }

    /// The object as the tree of `top` sees it.
    pub(super) fn object(&self, database: Oid, top: Xid, id: ObjectId) -> Option<&Object> {
        View { followed: self.databases.get(&database)?, timeline: self.timelines.get(&top) }
            .get(id)
    }

    fn view(&self, boundary: &Boundary) -> Option<View<'_>> {
        let followed = self.databases.get(&boundary.database).filter(|it| !it.dropped)?;
        Some(View { followed, timeline: self.timelines.get(&boundary.top) })
    }

    pub fn need(&self, boundary: &Boundary) -> Need {
        let Some(view) = self.view(boundary) else { return Need::Nothing };
        let Followed { horizon, start, .. } = *view.followed;
        let began_unseen =
            boundary.top.precedes(horizon) && start.is_none_or(|it| boundary.at <= it);
        let mut wanted = Wanted::default();
        let mut created = view.suspect(&boundary.changes, |_| true, &mut wanted);
        match &boundary.kind {
            BoundaryKind::DatabaseMoved => return Need::Everything,
            BoundaryKind::Abort { .. }
            | BoundaryKind::DatabaseDropped { .. }
            | BoundaryKind::OriginsChanged => {
                return Need::Nothing;
            }
            BoundaryKind::Command { .. } if began_unseen => return Need::Nothing,
            BoundaryKind::Command { .. } => {}
            BoundaryKind::Commit { .. } if began_unseen => return Need::Everything,
            BoundaryKind::Commit { earlier } if self.is_fenced(boundary.top) => {
                created |= view.suspect(earlier, |_| true, &mut wanted);
            }
            // An object that no table used at its own boundary may be in use by now.
            BoundaryKind::Commit { earlier } => {
                view.suspect(earlier, |id| view.own(id).is_none(), &mut wanted);
            }
        }
        let is_relevant = created || !wanted.objects.is_empty() || !wanted.labels.is_empty();
        if is_relevant { Need::Read(wanted) } else { Need::Nothing }
    }

    /// The objects among those read at a command boundary whose committed state must be read too:
    /// to tell the tree's work from that of others, and so that the log sees others' later changes.
    pub fn doubtful(&self, boundary: &Boundary, read: &[Change]) -> Vec<ObjectId> {
        let view = self.view(boundary).expect("only followed databases are read");
        // The log already has the committed state of every table.
        let is_table = |id: ObjectId, object: &Option<Object>| {
            let relation = object.as_ref().or(view.get(id)).and_then(Object::relation);
            relation.is_some_and(|it| it.kind != RelationKind::RowType)
        };
        let is_doubtful =
            |change @ (id, object): &&Change| view.differs(change) && !is_table(*id, object);
        read.iter().filter(is_doubtful).map(|&(id, _)| id).collect()
    }

    /// The entry for a command boundary. `committed` is what was read of the doubtful objects.
    pub fn command(
        &self,
        boundary: &Boundary,
        xid: Xid,
        mut own: Vec<Change>,
        committed: Vec<Change>,
    ) -> Event {
        let view = self.view(boundary).expect("only followed databases are read");
        let is_news = |(id, object): &Change| view.followed.catalog.get(*id) != object.as_ref();
        let discovered: BTreeMap<_, _> = committed.into_iter().filter(is_news).collect();
        own.retain(|change @ (id, object)| match view.own(*id).or(discovered.get(id)) {
            // Keep named objects even if unchanged, so that the commit need not read them again.
            _ if is_named(&boundary.changes, *id) => true,
            Some(before) => before != object,
            None => view.differs(change),
        });
        Event::Command { top: boundary.top, xid, own, discovered: discovered.into_iter().collect() }
    }

    /// The entry for what was read at a commit. With `is_everything`, the rest is gone.
    pub fn event(&self, boundary: &Boundary, read: Vec<Change>, is_everything: bool) -> Event {
        let view = self.view(boundary).expect("only followed databases are read");
        let (top, first_touch) = (boundary.top, boundary.first_touch);
        let mut changes = Vec::new();
        if is_everything {
            let present: foldhash::HashSet<_> = read.iter().map(|&(id, _)| id).collect();
            let gone = view.followed.catalog.objects().filter(|(id, _)| !present.contains(id));
            // Other objects may be in use by a timeline, and do no harm if they linger.
            let gone = gone
                .filter(|(_, object)| matches!(object, Object::Relation(it) if it.file.is_some()));
            changes.extend(gone.map(|(id, _)| (id, None)));
        }
        changes.extend(read.into_iter().filter(|change| view.differs(change)));
        Event::Commit { top, first_touch, changes }
    }
}

/// The catalog as one transaction tree sees it.
struct View<'a> {
    followed: &'a Followed,
    timeline: Option<&'a DescriptorTimeline>,
}

impl<'a> View<'a> {
    fn own(&self, id: ObjectId) -> Option<&'a Option<Object>> {
        self.timeline?.latest.get(&id)
    }

    fn get(&self, id: ObjectId) -> Option<&'a Object> {
        self.own(id).map_or_else(|| self.followed.catalog.get(id), Option::as_ref)
    }

    fn differs(&self, (id, object): &Change) -> bool {
        self.get(*id) != object.as_ref()
    }

    /// Adds the known objects among `changes` that `accept` takes. Returns whether the others may
    /// lead to a table: a new one, or the owner of a TOAST table or an index.
    fn suspect(
        &self,
        changes: &Changes,
        accept: impl Fn(ObjectId) -> bool,
        wanted: &mut Wanted,
    ) -> bool {
        let table_of = |&oid| self.followed.catalog.table_keyed_by(oid).unwrap_or(oid);
        let named = (changes.relations.iter().map(table_of).map(ObjectId::Relation))
            .chain(changes.types.iter().copied().map(ObjectId::Type))
            .chain(changes.schemas.iter().copied().map(ObjectId::Schema));
        for id in named.filter(|&id| accept(id)) {
            match id {
                _ if self.get(id).is_some() => wanted.objects.push(id),
                ObjectId::Relation(oid) => wanted.tables.push(oid),
                ObjectId::Type(_) | ObjectId::Schema(_) => {}
            }
        }
        wanted.labels.extend(&changes.labels);
        changes.created_file || changes.edited_index
    }
}

fn is_named(changes: &Changes, id: ObjectId) -> bool {
    match id {
        ObjectId::Relation(oid) => changes.relations.contains(&oid),
        ObjectId::Schema(oid) => changes.schemas.contains(&oid),
        ObjectId::Type(oid) => changes.types.contains(&oid),
    }
}
