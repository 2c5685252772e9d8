//! Turns the pump's kept records into the shadow's WAL.

use std::path::Path;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::fold::Fold;
use super::gist::GistPositions;
use super::resume::{Origin, Resumed, resume};
use super::{Marker, ShadowWal, marker};
use crate::error::{Error, Result};
use crate::pump::Keep;
use crate::wal::frame::Span;
use crate::wal::page::PAGE_BYTES;
use crate::wal::record::{self, Fields, Layout, Malformed, RecordHeader};
use crate::wal::writer::WalWriter;
use crate::wal::xact::Outcome;
use crate::wal::{Fingerprint, Kind, Locator, Lsn, Oid, Rmgr, Xid, cluster_records, image};

pub struct Compactor {
    pub wal: Arc<ShadowWal>,
    writer: WalWriter,
    fold: Fold,
    gist: GistPositions,
    /// Kept records that start before this have been taken. They come again after a restart.
    taken: Lsn,
    /// Of all that has been handed on. Each stop stores it.
    pub fingerprint: Fingerprint,
    /// The WAL so far is the shadow's own copy, which may hold statistics.
    is_adopted: bool,
    /// The files to make empty before the first marker.
    empty_files: Vec<(Locator, Keep)>,
    /// Up to here in the source's WAL, kept records may hold a user's values.
    doubtful_until: Option<Lsn>,
    /// The next checkpoint's redo position lies after this, in the shadow's WAL.
    last_checkpoint: Lsn,
    removed_before: Lsn,
}

impl Compactor {
    /// A shadow that has had no marker yet is stopped, if it is running.
    pub fn open(state_dir: &Path, origin: &Origin) -> Result<Self> {
        let Resumed { wal, cursor, source, fingerprint } = resume(state_dir, origin)?;
        let is_adopted = wal.adopted_at.is_some();
        let (fold, gist, empty_files, last_checkpoint, removed_before) = Default::default();
        let mut writer = WalWriter::new(origin.cluster, wal.segments.timeline, cursor);
        if source < wal.closed_up_from {
            // Recovery begins there, and before version 17 no kept record need start there.
            writer.begin_at(source);
        }
        Ok(Self {
            writer,
            wal: Arc::new(wal),
            fold,
            gist,
            taken: source,
            fingerprint,
            is_adopted,
            empty_files,
            doubtful_until: None,
            last_checkpoint,
            removed_before,
        })
    }

    /// Where the first marker will be at the earliest, unless it has been written.
    pub fn needs_empty_files_at(&self) -> Option<Lsn> {
        (self.wal.resumes_from() == Lsn::NONE).then(|| self.taken.max(self.wal.closed_up_from))
    }

    pub fn set_empty_files(&mut self, files: Vec<(Locator, Keep)>) {
        self.empty_files = files;
    }

    /// Says that an adopted shadow may go on getting a user's values until `source`.
    pub fn doubt_until(&mut self, source: Lsn) {
        self.doubtful_until = self.is_adopted.then_some(source);
    }

    /// Says that every kept record before `walked` has been given.
    pub fn advance(&mut self, walked: Lsn) {
        self.taken = self.taken.max(walked);
    }

    /// Takes a kept record, which lies at `span` in the source's WAL.
    #[inline]
    pub fn record(&mut self, span: Span, bytes: &[u8]) -> Result<()> {
        if span.start < self.taken {
            return Ok(());
        }
        let malformed = |why| malformed(span, why);
        let header = RecordHeader::read(bytes).map_err(malformed)?;
        let (mut file, mut replaces_page) = (Oid::NONE, false);
        let layout = record::walk(bytes, |block| {
            (file, replaces_page) = (block.locator.file, replaces_page || block.replaces_page());
        });
        let (layout, kind) = (layout.map_err(malformed)?, header.kind());
        if span.start < self.wal.closed_up_from {
            return self.in_place(span, kind, &layout, bytes);
        }
        self.close_up_from(span.start)?;
        if matches!(kind, Kind::COMMIT | Kind::ABORT) {
            let major = self.wal.segments.cluster.major;
            let outcome = Outcome::parse(major, header.xid, header.info, layout.main(bytes));
            if let Some(outcome) = Some(outcome.map_err(malformed)?).filter(|it| it.is_plain) {
                self.fold.add(kind, &outcome);
                if self.fold.is_full() {
                    self.unfold();
                }
                return Ok(());
            }
        }
        if is_about_the_sources_wal(kind) || kind == Kind::BACKUP_END {
            return Ok(());
        }
        self.unfold();
        // Recovery may start after a change to a page that it would have to read: a restartpoint
        // has written that page. It must not start after anything else.
        if replaces_page || !file.is_some() && kind.rmgr() != Rmgr::TRANSACTION {
            self.mark(span.start, false);
        }
        if matches!(kind, Kind::ONLINE_CHECKPOINT | Kind::SHUTDOWN_CHECKPOINT) {
            return self.checkpoint(span, &layout, bytes);
        }
        let is_gist = kind.rmgr() == Rmgr::GIST;
        let may_have_nsn = file >= Oid::FIRST_USER && (is_gist || kind.rmgr() == Rmgr::XLOG);
        let translated = may_have_nsn.then(|| self.gist.translate(kind, bytes));
        let translated = translated.transpose().map_err(malformed)?.flatten();
        let own = self.writer.append(translated.as_deref().unwrap_or(bytes));
        if is_gist {
            self.gist.note(span.end, own.end);
        }
        Ok(())
    }

    /// Writes a record at the position that it has on the source.
    #[cold]
    fn in_place(&mut self, span: Span, kind: Kind, layout: &Layout, bytes: &[u8]) -> Result<()> {
        if is_about_the_sources_wal(kind) {
            return Ok(());
        }
        self.pad_to(span.start)?;
        if !matches!(kind, Kind::COMMIT | Kind::ABORT)
            && self.wal.markers().at(span.start).is_none()
        {
            self.wal.markers().push(Marker { source: span.start, own: span.start });
        }
        if matches!(kind, Kind::ONLINE_CHECKPOINT | Kind::SHUTDOWN_CHECKPOINT) {
            return self.checkpoint(span, layout, bytes);
        }
        self.writer.append(bytes);
        Ok(())
    }

    fn pad_to(&mut self, position: Lsn) -> Result<()> {
        while self.writer.pad_towards(position) {
            self.write()?;
        }
        Ok(())
    }

    /// Comes before anything is written at a position of its own.
    #[inline]
    fn close_up_from(&mut self, source: Lsn) -> Result<()> {
        if self.writer.end() < self.wal.closed_up_from {
            self.pad_to(source)?;
        }
        let is_adopted = std::mem::take(&mut self.is_adopted);
        if self.doubtful_until.take_if(|until| *until <= source).is_some() || is_adopted {
            self.leave_segment();
        }
        while let Some((file, keep)) = self.empty_files.pop() {
            let emptying =
                if is_adopted { cluster_records::truncation } else { cluster_records::creation };
            self.writer.append(&emptying(file));
            if keep == Keep::EmptyIndex {
                self.writer.append(&image::empty_btree(file));
            }
        }
        Ok(())
    }

    /// Lets the segments so far go after the next checkpoint, with the values in them.
    #[cold]
    fn leave_segment(&mut self) {
        self.writer.append(&record::build(Kind::SWITCH, Xid::NONE, &[]));
        // `trim` keeps the page before a checkpoint.
        self.writer.pad_towards(self.writer.end() + PAGE_BYTES);
    }

    /// Moves the redo position and the timelines to the shadow's WAL. A checkpoint whose redo
    /// position is older than the markers is left out, and the next one serves.
    #[cold]
    fn checkpoint(&mut self, span: Span, layout: &Layout, bytes: &[u8]) -> Result<()> {
        let mut main = Fields(layout.main(bytes));
        let (redo, _timelines): (Lsn, u64) = main
            .take()
            .and_then(|redo| Ok((redo, main.take()?)))
            .map_err(|why| malformed(span, why))?;
        self.last_checkpoint = self.writer.end();
        let Some(marker) = self.wal.markers().first_from(redo) else { return Ok(()) };
        let (redo, timeline) =
            (self.wal.segments.cluster.record_start(marker.own), self.wal.segments.timeline);
        let headers = &bytes[..bytes.len() - layout.main(bytes).len()];
        self.writer.append(&[headers, redo.as_bytes(), [timeline; 2].as_bytes(), main.0].concat());
        Ok(())
    }

    fn unfold(&mut self) {
        self.fold.take_records().for_each(|record| _ = self.writer.append(&record));
    }

    fn mark(&mut self, source: Lsn, is_stop: bool) {
        let mut markers = self.wal.markers();
        if markers.at(source).is_none() {
            let record = marker::record(source, is_stop.then_some(&self.fingerprint));
            markers.push(Marker { source, own: self.writer.append(&record).end });
        }
    }

    /// Where the shadow stands once it has replayed exactly what precedes `source`. No kept record
    /// from there on may have been given, unless in an earlier reading of the same WAL.
    pub fn stop_at(&mut self, source: Lsn) -> Result<Option<Marker>> {
        if source >= self.taken.max(self.wal.closed_up_from) {
            self.close_up_from(source)?;
            self.unfold();
            self.mark(source, true);
            self.write()?;
            (self.taken, self.wal.markers().last_stop) = (source, source);
        }
        Ok(self.wal.markers().at(source))
    }

    /// How far the shadow may go once all before `walked` is decided.
    pub fn stop_by(&mut self, walked: Lsn) -> Result<Marker> {
        self.stop_at(walked)?;
        self.write()?;
        let end = self.writer.end();
        Ok(match end <= self.wal.closed_up_from {
            true => Marker { source: end, own: end },
            false => self.wal.markers().last_where(|it| it.source <= walked).unwrap_or_default(),
        })
    }

    pub fn write(&mut self) -> Result<()> {
        let start = Lsn(self.writer.end().0 - self.writer.bytes.len() as u64);
        if !self.writer.bytes.is_empty() {
            self.wal.segments.write(start, &self.writer.bytes)?;
            self.writer.bytes.clear();
            self.writer.bytes.shrink_to(1 << 20);
        }
        Ok(())
    }

    /// Removes what neither a shadow that has replayed up to `replayed` nor a restart needs.
    pub fn trim(&mut self, replayed: Lsn) -> Result<()> {
        // The marker that ends at either position may have begun on the page before.
        let needed = Lsn(replayed.min(self.last_checkpoint).0.saturating_sub(PAGE_BYTES as u64));
        self.wal.markers().forget_before(needed);
        let segment = self.wal.segments.cluster.segment_size.floor(needed);
        if segment > self.removed_before {
            self.removed_before = segment;
            self.wal.segments.remove_before(segment)?;
        }
        Ok(())
    }
}

/// These describe the layout or the history of the source's WAL, neither of which the shadow shares.
fn is_about_the_sources_wal(kind: Kind) -> bool {
    use Kind as K;
    matches!(
        kind,
        K::NOOP | K::SWITCH | K::RESTORE_POINT | K::END_OF_RECOVERY | K::OVERWRITE_CONTRECORD
    )
}

#[cold]
fn malformed(span: Span, why: Malformed) -> Error {
    Error::permanent(format!("malformed record at {}: {why}. Run `walpump resync`", span.start))
}
