//! One record's way through the pump: check, walk, decide, dispatch, rewrite.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::shadow_relations::ShadowRelations;
use super::{Head, Mark, Reason, Record, RecordSink, Tracker, Verdict};
use crate::runtime::prefetch;
use crate::telemetry::PumpStats;
use crate::wal::cluster_records::MAIN_FORK;
use crate::wal::crc::Crc;
use crate::wal::frame::{Cursor, Records, Rejected, Span};
use crate::wal::heap::Pages;
use crate::wal::noop::Rewriter;
use crate::wal::page::{self, Cluster};
use crate::wal::record::{self, Block, Layout, Malformed, RecordHeader};
use crate::wal::{Fingerprint, Kind, Landmark, Locator, Lsn, Rmgr, cluster_records};

/// Chunks arrive from another core. This is far enough ahead to hide a fetch from its cache.
const PREFETCH_BYTES: usize = 2048;
/// A mark copies the open trees, so it waits for this much WAL per entry that it would copy.
const WAL_BYTES_PER_MARK_ENTRY: usize = 4096;
const FREE_MARK_ENTRIES: usize = 1024;

/// Which kinds of record may take the header-only path.
pub(super) struct Routes {
    open: bool,
    header_only: Box<[bool; Kind::COUNT]>,
}

impl Routes {
    pub fn new(sink: &impl RecordSink) -> Self {
        let open = sink.header_only();
        let mut header_only = Box::new([false; Kind::COUNT]);
        for kind in Kind::all() {
            header_only[kind.index()] = open && payload_is_unread(kind) && !sink.wants(kind);
        }
        Self { open, header_only }
    }

    pub fn refresh(&mut self, sink: &impl RecordSink) {
        if self.open != sink.header_only() {
            *self = Self::new(sink);
        }
    }
}

/// Index, sequence, generic and page-image records, which teach the tracker nothing.
fn payload_is_unread(kind: Kind) -> bool {
    let indexes = [Rmgr::BTREE, Rmgr::HASH, Rmgr::GIN, Rmgr::GIST, Rmgr::SPGIST, Rmgr::BRIN];
    indexes.contains(&kind.rmgr()) && !matches!(kind, Kind::BTREE_REUSE | Kind::GIST_REUSE)
        || matches!(kind.rmgr(), Rmgr::SEQUENCE | Rmgr::GENERIC)
        || matches!(kind, Kind::IMAGE | Kind::HINT_IMAGE)
}

/// All of the pump that a record can change.
pub(super) struct PumpState<S> {
    pub cluster: Cluster,
    pub tracker: Tracker,
    pub rewriter: Rewriter,
    pub routes: Routes,
    pub sink: S,
    pub marks: Vec<Mark>,
    pub last_mark: Lsn,
    /// Of the last record, as the source wrote it.
    pub last_crc: u32,
    pub dated: Option<Landmark>,
    /// Records before this were read by an earlier pump.
    pub started_at: Lsn,
}

/// Takes the records of one run of bytes from the framer.
pub(super) struct RecordFilter<'a, C, S> {
    pub crc: C,
    pub state: &'a mut PumpState<S>,
    pub stats: &'a mut PumpStats,
}

impl<C: Crc, S: RecordSink> Records for RecordFilter<'_, C, S> {
    #[inline(always)]
    fn record(&mut self, bytes: &mut [u8], span: Span) -> Result<(), Rejected> {
        let header = RecordHeader::read(bytes)?;
        let timer = self.stats.start_sample(header.rmgr);
        prefetch::for_write::<3, _>(bytes.as_ptr(), PREFETCH_BYTES);
        let computed = self.crc.record(bytes);
        if computed != header.crc {
            return Err(Rejected::Crc { stored: header.crc, computed });
        }
        let skipped = match self.header_only_path(&header, bytes, span)? {
            Some(reason) => Some(reason),
            None => self.full_path(&header, bytes, span)?,
        };
        if let Some(reason) = skipped {
            self.stats.skipped[reason as usize] += 1;
            self.state.rewriter.rewrite(self.crc, bytes);
        }
        self.state.last_crc = computed;
        let counters = self.stats.counters(header.rmgr);
        counters.records += 1;
        counters.bytes += u64::from(header.length);
        if let Some(started) = timer {
            self.stats.end_sample(header.rmgr, started);
        }
        Ok(())
    }

    #[cold]
    fn segment(&mut self, cursor: Cursor) {
        let state = &mut *self.state;
        let copied = state.tracker.trees.weight().saturating_sub(FREE_MARK_ENTRIES);
        if cursor.next - state.last_mark > copied * WAL_BYTES_PER_MARK_ENTRY {
            state.last_mark = cursor.next;
            state.marks.push(Mark {
                cursor: Some(cursor),
                first_page: page::floor(cursor.next),
                tracker: state.tracker.clone(),
            });
        }
    }
}

impl<C: Crc, S: RecordSink> RecordFilter<'_, C, S> {
    /// Returns why the record is dropped, unless it must take the full path.
    #[inline(always)]
    fn header_only_path(
        &mut self,
        header: &RecordHeader,
        bytes: &[u8],
        span: Span,
    ) -> Result<Option<Reason>, Malformed> {
        let PumpState { tracker, routes, sink, .. } = &mut *self.state;
        let kind = header.kind();
        if !routes.header_only[kind.index()] {
            return Ok(None);
        }
        let (layout, first, _, kept) = walk(tracker, bytes)?;
        if kept {
            return Ok(None);
        }
        let head = head(header, span, first, false);
        tracker.note(kind, head.xid, layout.top_xid, head.locator);
        sink.header(&head);
        self.stats.counters(header.rmgr).header_only += 1;
        Ok(head.verdict.reason())
    }

    /// Returns why the record is dropped, if it is.
    #[inline(always)]
    fn full_path(
        &mut self,
        header: &RecordHeader,
        bytes: &mut [u8],
        span: Span,
    ) -> Result<Option<Reason>, Malformed> {
        let PumpState { cluster, tracker, sink, dated, .. } = &mut *self.state;
        let (layout, first, pages, kept) = walk(tracker, bytes)?;
        let head = head(header, span, first, kept);
        tracker.note(head.kind, head.xid, layout.top_xid, head.locator);
        let block = first.filter(|block| block.id == 0);
        let mut record = Record {
            head,
            top: tracker.top_of(head.xid),
            origin: layout.origin,
            pages,
            block: block.map_or(&[], |block| layout.data(bytes, &block)),
            main: layout.main(bytes),
        };
        tracker
            .observe(cluster, &mut record, &mut |boundary| sink.boundary(&Arc::new(boundary)))?;
        if sink.wants(head.kind) {
            sink.record(&record);
        }
        let verdict = record.head.verdict;
        if verdict == Verdict::Shadow {
            self.stats.counters(header.rmgr).to_shadow += 1;
            if Fingerprint::is_dated(head.kind) {
                *dated = Some(Landmark::new(span, header.crc));
            }
            let Record { head, top, origin, .. } = record;
            if matches!(head.kind, Kind::CREATE_TABLESPACE | Kind::LOCKS | Kind::INVALIDATIONS)
                && amend(&tracker.shadow_relations, head.kind, head.locator, &layout, bytes)
            {
                self.crc.seal(self.crc.body(bytes), bytes);
            }
            sink.kept(
                &Record { head, top, origin, pages, block: &[], main: layout.main(bytes) },
                bytes,
                tracker,
            );
            tracker.new_empty_indexes.clear();
        }
        Ok(verdict.reason())
    }
}

/// Also gives the first block, the pages, and whether the shadow keeps the file of any.
#[inline(always)]
fn walk(
    tracker: &Tracker,
    bytes: &[u8],
) -> Result<(Layout, Option<Block>, Pages, bool), Malformed> {
    let (mut first, mut second, mut kept) = (None, 0, false);
    let layout = record::walk(
        bytes,
        #[inline(always)]
        |block| {
            kept |= tracker.files.keeps(block.locator);
            first.get_or_insert(block);
            second = if block.id <= 1 { block.number } else { second };
        },
    )?;
    Ok((layout, first, Pages { first: first.map_or(0, |block| block.number), second }, kept))
}

#[inline(always)]
fn head(header: &RecordHeader, span: Span, first: Option<Block>, kept: bool) -> Head {
    let (verdict, locator) = match first {
        Some(block) if kept => (Verdict::Shadow, block.locator),
        Some(block) => (Verdict::Decoder(Reason::UserRelation), block.locator),
        None => (Verdict::Decoder(Reason::NoPages), Locator::default()),
    };
    let RecordHeader { length, xid, info, .. } = *header;
    Head { span, length, xid, kind: header.kind(), info, verdict, locator }
}

/// Edits a record that the shadow must not replay as it is. Returns whether it did.
#[cold]
fn amend(
    shadow_relations: &ShadowRelations,
    kind: Kind,
    file: Locator,
    layout: &Layout,
    bytes: &mut [u8],
) -> bool {
    let (header, main) = bytes.split_at_mut(bytes.len() - layout.main_bytes as usize);
    match kind {
        // With no path the tablespace is made inside the shadow, not in the source's directory.
        Kind::CREATE_TABLESPACE => cluster_records::tablespace_path(main).fill(0),
        Kind::LOCKS => {
            cluster_records::retain_locks(main, |lock| {
                shadow_relations.has((lock.database, lock.relation))
            });
        }
        // Replay ignores these invalidations, and one message is as long as a file's creation.
        Kind::INVALIDATIONS if file.file.is_some() => {
            main.fill(0);
            let creation = file.as_bytes().iter().chain(MAIN_FORK.as_bytes());
            main.iter_mut().zip(creation).for_each(|(byte, new)| *byte = *new);
            RecordHeader::set_kind(header, Kind::CREATE_FILE);
        }
        _ => return false,
    }
    true
}
