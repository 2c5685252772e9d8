//! Tells a segment that holds WAL from one that the server has only set aside for later.

use zerocopy::FromBytes;

use super::file::{WalFile, read_error};
use crate::error::{Error, Result};
use crate::wal::page::{Cluster, PAGE_BYTES, PageHeader, SHORT_HEADER_BYTES};
use crate::wal::{Lsn, SegmentName, SegmentSize};

/// The cluster whose WAL the file holds, or `None` if it is recycled or zeroed.
pub fn cluster_of(file: &WalFile, name: SegmentName) -> Result<Option<Cluster>> {
    let head = file.prefix(PAGE_BYTES + SHORT_HEADER_BYTES)?;
    let written = || file.written_bytes().map_err(|error| read_error(&file.path, "", &error));
    if head.iter().all(|&byte| byte == 0) && written()? == 0 {
        return Ok(None);
    }
    let cluster = Cluster::from_segment_start(&head).map_err(|why| bad_segment(file, &why))?;
    let start = start_of(file, name, cluster.segment_size)?;
    if is_recycled(&head, start, cluster.segment_size) {
        return Ok(None);
    }
    cluster
        .check_page(&head, start)
        .map_err(|why| bad_segment(file, &format!("at {start}, {why}")))?;
    Ok(Some(cluster))
}

/// Where the segment starts. Any length that a page of it states leads to a valid position too.
pub fn start_of(file: &WalFile, name: SegmentName, size: SegmentSize) -> Result<Lsn> {
    name.start(size).filter(|&start| Lsn::MAX - start >= 1 << 33).ok_or_else(|| {
        Error::permanent(format!(
            "{} is not named like a segment of {} MiB. Move other clusters' WAL out of the directory",
            file.path.display(),
            size.bytes() >> 20
        ))
    })
}

/// A recycled file keeps the addresses of an earlier segment. The second page tells that from a
/// first page whose address is damaged.
fn is_recycled(head: &[u8], start: Lsn, size: SegmentSize) -> bool {
    let address = |at: usize| Some(PageHeader::read_from_prefix(head.get(at..)?).ok()?.0.address);
    address(0).is_some_and(|first| first < start && size.offset(first) == 0)
        && address(PAGE_BYTES) != Some(start + PAGE_BYTES)
}

fn bad_segment(file: &WalFile, why: &str) -> Error {
    Error::permanent(format!(
        "{} does not start as a WAL segment should: {why}. Replace it with a good copy, or move it \
         away to start at the next segment",
        file.path.display()
    ))
}
