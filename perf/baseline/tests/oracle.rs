//! Holds walpump's parser to that of wal-rus, on every record of the fixtures.

use std::path::Path;

use walpump::source::segments::WalDir;
use walpump::wal::frame::{Framer, Records, Rejected, Span};
use walpump::wal::{Major, record};
use walrus::pg::walparser::parse_record_from_bytes;

struct Compared {
    major: Major,
    records: usize,
}

impl Records for Compared {
    fn record(&mut self, bytes: &mut [u8], span: Span) -> Result<(), Rejected> {
        let ours = record::parse(bytes)?;
        let theirs = parse_record_from_bytes(bytes, self.major.page_magic()).unwrap();
        let our_blocks = ours.blocks.iter().map(|&(block, image, data)| {
            let file = [block.locator.tablespace.0, block.locator.database.0, block.locator.file.0];
            (block.id, block.fork(), file, block.number, image, data)
        });
        let their_blocks = theirs.blocks.iter().map(|block| {
            let (header, at) = (&block.header, block.header.location);
            let file = [at.rel.spc_node, at.rel.db_node, at.rel.rel_node];
            (header.block_id, header.fork_num(), file, at.block_no, &*block.image, &*block.data)
        });
        let place = span.start;
        assert_eq!(Vec::from_iter(our_blocks), Vec::from_iter(their_blocks), "at {place}");
        assert_eq!(
            ({ ours.header.xid }.0, ours.layout.top_xid.0, ours.layout.origin, ours.main),
            (theirs.header.xact_id, theirs.toplevel_xid, theirs.origin, &*theirs.main_data),
            "at {place}"
        );
        self.records += 1;
        Ok(())
    }
}

#[test]
fn both_parsers_agree_on_every_fixture_record() {
    for major in Major::ALL {
        let fixture = format!("{}/../../fixtures/pg{}", env!("CARGO_MANIFEST_DIR"), major.number());
        let dir = WalDir::open(Path::new(&fixture)).unwrap();
        let mut wal = dir.read_all().unwrap();
        let mut compared = Compared { major, records: 0 };
        Framer::new(dir.cluster(), dir.start(), None).walk(&mut wal, &mut compared).unwrap();
        println!("{fixture}: {} records", compared.records);
        assert!(compared.records > 1000);
    }
}
