//! The catalog tracker: all that the pump remembers from one record to the next.
//!
//! A catalog's new file is written before anything says whose it is. But the exclusive lock on the
//! catalog is logged first, so the tracker looks closely at what a tree creates under such a lock.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::files::{Keep, KeptFiles};
use super::rebuilds::Rebuilds;
use super::shadow_relations::{RelationId, ShadowRelations};
use super::subxids::Subxids;
use super::trees::Trees;
use super::{Boundary, BoundaryKind, Reason, Record, Verdict};
use crate::delta::delta_by_field;
use crate::stored::since;
use crate::wal::cluster_records::{
    self, CopyDatabase, CreateFile, INIT_FORK, MAIN_FORK, Running, TruncateFile,
};
use crate::wal::page::{self, Cluster};
use crate::wal::record::{Fields, Malformed};
use crate::wal::xact::{Invalidations, Outcome};
use crate::wal::{Kind, Locator, Lsn, Oid, Rmgr, Xid, heap};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tracker {
    pub(super) files: KeptFiles,
    pub(super) trees: Trees,
    pub(super) shadow_relations: ShadowRelations,
    /// Databases that were copied to another tablespace, and are not yet removed from the old one.
    moving: BTreeSet<Oid>,
    xid_ceiling: Xid,
    #[serde(deserialize_with = "since::<2, _, _>")]
    rebuilds: Rebuilds,
    #[serde(deserialize_with = "since::<2, _, _>")]
    pub(super) subxids: Subxids,
    /// Empty indexes that the current record creates or identifies. Each needs its one page.
    #[serde(skip)]
    pub(super) new_empty_indexes: Vec<Locator>,
}

delta_by_field!(Tracker {
    1: files whole,
    2: trees whole,
    3: shadow_relations whole,
    4: moving whole,
    5: xid_ceiling whole,
    6: rebuilds whole,
    7: subxids whole,
} never_stored: new_empty_indexes);

#[inline(never)]
fn origins_changed(cluster: &Cluster, messages: Invalidations<'_>, end: Lsn) -> Option<Boundary> {
    let boundary = || Boundary::of_database(BoundaryKind::OriginsChanged, Oid::NONE, end);
    messages.include_origins(cluster.major).then(boundary)
}

impl Tracker {
    pub fn new(kept: impl IntoIterator<Item = (Locator, Keep)>) -> Self {
        let files = kept.into_iter().collect::<std::collections::BTreeMap<_, _>>().into();
        let (trees, shadow_relations, moving, xid_ceiling, rebuilds, subxids, new_empty_indexes) =
            Default::default();
        Self {
            files,
            trees,
            shadow_relations,
            moving,
            xid_ceiling,
            rebuilds,
            subxids,
            new_empty_indexes,
        }
    }

    /// The files whose numbers do not tell how the shadow keeps them.
    pub fn files(&self) -> impl Iterator<Item = (Locator, Keep)> {
        self.files.iter()
    }

    pub fn set_file(&mut self, locator: Locator, keep: Keep) {
        self.files.insert(locator, keep);
    }

    /// Names the relations whose files were given as [`Keep::ShadowRelation`].
    pub fn with_shadow_relations(self, relations: BTreeSet<RelationId>) -> Self {
        Self { shadow_relations: ShadowRelations::new(relations), ..self }
    }

    /// The highest xid in any record's header so far.
    pub fn xid_ceiling(&self) -> Xid {
        self.xid_ceiling
    }

    pub fn top_of(&self, xid: Xid) -> Xid {
        self.trees.top(xid)
    }

    /// Notes what matters of every record, on the header-only path too.
    #[inline(always)]
    pub(super) fn note(&mut self, kind: Kind, xid: Xid, top_xid: Xid, locator: Locator) {
        let higher = xid.is_some() & (self.xid_ceiling.precedes(xid) | !self.xid_ceiling.is_some());
        self.xid_ceiling = std::hint::select_unpredictable(higher, xid, self.xid_ceiling);
        if top_xid.is_some() {
            self.trees.link(xid, top_xid);
        }
        if kind == Kind::IMAGE {
            self.trees.image_written(xid, locator.file);
            self.rebuilds.forget(locator);
        }
    }

    /// The full path: learns from the record, and settles a verdict that its blocks did not.
    #[inline(always)]
    pub(super) fn observe(
        &mut self,
        cluster: &Cluster,
        record: &mut Record<'_>,
        raise: &mut impl FnMut(Boundary),
    ) -> Result<(), Malformed> {
        match record.head.kind {
            Kind::INSERT | Kind::MULTI_INSERT | Kind::UPDATE | Kind::HOT_UPDATE | Kind::DELETE => {
                if record.head.verdict == Verdict::Shadow || !self.trees.all_clean() {
                    self.row(cluster, record, raise);
                }
            }
            Kind::COMMIT | Kind::COMMIT_PREPARED => {
                let commit = self.outcome(cluster, record)?;
                record.top = commit.xid;
                let end = record.head.span.end;
                let boundary = self.trees.commit(cluster.major, &commit, end);
                if commit.changed_directories {
                    self.raise_moves(end, raise);
                } else if let Some(boundary) = boundary {
                    raise(boundary);
                }
                if !commit.invalidations.is_empty()
                    && let Some(boundary) = origins_changed(cluster, commit.invalidations, end)
                {
                    raise(boundary);
                }
            }
            _ if record.head.locator.file.is_some() => {}
            _ => self.blockless(cluster, record, raise)?,
        }
        Ok(())
    }

    /// ALTER DATABASE SET TABLESPACE copies before it has an xid, so any commit that changes
    /// directories may be the one that ends a move.
    #[cold]
    fn raise_moves(&self, end: Lsn, raise: &mut impl FnMut(Boundary)) {
        for &database in &self.moving {
            raise(Boundary::of_database(BoundaryKind::DatabaseMoved, database, end));
        }
    }

    #[inline(never)]
    fn row(
        &mut self,
        cluster: &Cluster,
        record: &mut Record<'_>,
        raise: &mut impl FnMut(Boundary),
    ) {
        let head = &mut record.head;
        if head.locator.file < Oid::FIRST_USER && head.kind != Kind::TRUNCATE {
            return;
        }
        if head.verdict == Verdict::Shadow && self.files.why(head.locator) == Some(Keep::Catalog) {
            if !heap::has_tuple(head.kind, record.main) {
                return;
            }
            // No catalog's rows are logged with their tuples, so the file was taken for one wrongly.
            self.files.insert(head.locator, Keep::Empty);
            head.verdict = Verdict::Decoder(Reason::UserRelation);
        }
        if !heap::is_logical(head.kind, record.main) {
            return;
        }
        let (start, page) = (head.span.start, page::floor(head.span.start));
        let previous_end = if start == page + cluster.header_bytes(page) { page } else { start };
        if let Some(boundary) = self.trees.before_row(head.xid, previous_end) {
            raise(boundary);
        }
    }

    #[inline(always)]
    fn outcome<'a>(
        &mut self,
        cluster: &Cluster,
        record: &mut Record<'a>,
    ) -> Result<Outcome<'a>, Malformed> {
        record.head.verdict = Verdict::Shadow;
        let outcome =
            Outcome::parse(cluster.major, record.head.xid, record.head.info, record.main)?;
        for locator in outcome.dropped_files() {
            self.files.remove(locator);
            self.trees.file_dropped(locator.file);
            self.shadow_relations.file_dropped(locator);
            self.rebuilds.forget(locator);
        }
        for relation in outcome.dropped_relations(cluster.major) {
            self.shadow_relations.relation_dropped(relation);
        }
        Ok(outcome)
    }

    #[inline(never)]
    fn blockless(
        &mut self,
        cluster: &Cluster,
        record: &mut Record<'_>,
        raise: &mut impl FnMut(Boundary),
    ) -> Result<(), Malformed> {
        let (head, mut main) = (record.head, Fields(record.main));
        record.head.verdict = blockless_verdict(head.kind);
        match head.kind {
            Kind::TRUNCATE => self.row(cluster, record, raise),
            Kind::NEW_CID => self.trees.open(head.xid).wrote_catalog(head.xid, head.span.start),
            Kind::INVALIDATIONS => {
                let messages = Invalidations::parse(record.main)?;
                self.trees.invalidated(cluster.major, head.xid, messages);
                let objects = messages.objects(cluster.major);
                let made = self.shadow_relations.invalidated(
                    objects,
                    record.top,
                    &self.trees,
                    &mut self.files,
                );
                // The shadow is to create this file in the record's place.
                record.head.locator = made.unwrap_or_default();
                self.new_empty_indexes = self.rebuilds.invalidated(
                    messages,
                    record.top,
                    &mut self.trees,
                    &mut self.files,
                );
            }
            Kind::ABORT | Kind::ABORT_PREPARED => {
                let abort = self.outcome(cluster, record)?;
                let boundary;
                (record.top, boundary) = self.trees.abort(&abort, head.span.end);
                if let Some(boundary) = boundary {
                    raise(boundary);
                }
            }
            Kind::RUNNING_XACTS => {
                let running = Running::parse(record.main)?;
                let oldest = running.header.oldest;
                self.subxids.observe(&running, &self.trees);
                self.shadow_relations.expire(oldest);
                self.trees.expire(oldest, head.span.end).into_iter().for_each(raise);
            }
            Kind::LOCKS => self.locks(record)?,
            Kind::BTREE_REUSE | Kind::GIST_REUSE
                if self.files.why(main.take()?) == Some(Keep::ShadowRelation) =>
            {
                record.head.verdict = Verdict::Shadow;
            }
            Kind::CREATE_FILE => {
                let create: CreateFile = main.take()?;
                self.create_file(head.xid, &create);
                self.judge_file(record, create.locator);
                if self.files.why(create.locator).is_some() {
                    record.head.verdict = Verdict::Shadow;
                }
                self.shadow_relations.created(&create, head.xid, &self.trees, &mut self.files);
            }
            Kind::TRUNCATE_FILE => self.judge_file(record, main.take::<TruncateFile>()?.locator),
            Kind::CREATE_DATABASE => self.trees.open(head.xid).new_database = main.take()?,
            Kind::COPY_DATABASE => {
                let CopyDatabase { source, target } = main.take()?;
                self.files.copy_directory(source, target);
                if source.database == target.database {
                    self.moving.insert(target.database);
                }
            }
            Kind::DROP_DATABASE => {
                let (database, tablespaces) = cluster_records::dropped_directories(record.main)?;
                self.files
                    .retain(|it| it.database != database || !tablespaces.contains(&it.tablespace));
                self.moving.remove(&database);
                let kind = BoundaryKind::DatabaseDropped { tablespaces };
                raise(Boundary::of_database(kind, database, head.span.end));
            }
            _ => {}
        }
        Ok(())
    }

    fn locks(&mut self, record: &mut Record<'_>) -> Result<(), Malformed> {
        for lock in cluster_records::locks(record.main)? {
            let is_shadow_relation = self.shadow_relations.locked(&lock, self.trees.top(lock.xid));
            let tree = self.trees.open(lock.xid);
            let oid = lock.relation;
            tree.locked_catalog |= oid.is_shadow_catalog() || oid.is_statistics();
            tree.locked_user_relation |= oid >= Oid::FIRST_USER;
            tree.owned.insert(oid);
            if is_shadow_relation {
                tree.locked_shadow_relation_in = lock.database;
                record.head.verdict = Verdict::Shadow;
            }
        }
        Ok(())
    }

    fn create_file(&mut self, xid: Xid, &CreateFile { locator, fork }: &CreateFile) {
        if fork == INIT_FORK {
            self.trees.unlogged_file_created(xid);
        }
        if fork != MAIN_FORK {
            return;
        }
        let (top, any_rewrote_catalog) = (self.trees.top(xid), self.trees.any_rewrote_catalog());
        let (known, undecided) = match self.trees.get(xid) {
            _ if locator.file.is_statistics() => (Some(Keep::of_relation(locator.file)), None),
            _ if locator.file < Oid::FIRST_USER => return,
            // The record does not name the template, whose file numbers the copy keeps.
            Some(tree) if tree.new_database == locator.database && locator.database.is_some() => {
                let Some(keep) = self.files.why_anywhere(locator.file) else { return };
                (Some(keep), None)
            }
            Some(tree) if tree.locked_catalog => {
                tree.rewrote_catalog = true;
                // SET TABLESPACE writes pages before it invalidates, so its lock must tell.
                (None, Some(if tree.locked_user_relation { Keep::Empty } else { Keep::Catalog }))
            }
            // A catalog's second REINDEX takes no new lock, so in a fresh savepoint it has no xid.
            _ => (None, (!xid.is_some() && any_rewrote_catalog).then_some(Keep::Empty)),
        };
        if let Some(keep) = known {
            self.new_empty_indexes.extend((keep == Keep::EmptyIndex).then_some(locator));
            return self.files.insert(locator, keep);
        } else if let Some(keep) = undecided {
            self.files.insert(locator, keep);
            self.rebuilds.created(locator, top);
        }
        self.trees.file_created(xid, locator.file);
    }

    fn judge_file(&self, record: &mut Record<'_>, locator: Locator) {
        record.head.locator = locator;
        if !self.files.keeps(locator) {
            record.head.verdict = Verdict::Decoder(Reason::UserRelation);
        }
    }
}

/// Cluster bookkeeping goes to the shadow. Nothing else without a block matters to it.
fn blockless_verdict(kind: Kind) -> Verdict {
    match kind.rmgr() {
        _ if kind == Kind::LOCKS => Verdict::Decoder(Reason::Lock),
        _ if matches!(kind, Kind::IMAGE | Kind::HINT_IMAGE) => Verdict::Decoder(Reason::NoPages),
        Rmgr::XLOG
        | Rmgr::TRANSACTION
        | Rmgr::STORAGE
        | Rmgr::CLOG
        | Rmgr::DATABASE
        | Rmgr::TABLESPACE
        | Rmgr::MULTIXACT
        | Rmgr::RELMAP
        | Rmgr::STANDBY
        | Rmgr::COMMIT_TS
        | Rmgr::ORIGIN => Verdict::Shadow,
        _ => Verdict::Decoder(Reason::NoPages),
    }
}
