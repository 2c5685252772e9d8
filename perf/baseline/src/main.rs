//! Parses the given segment files into owned records, and prints how many there were.
//!
//! It checks no CRC, rewrites nothing and hands nothing on, so a pump built this way costs more.

use std::error::Error;
use std::fs::File;
use std::hint::black_box;
use std::io::{BufRead, BufReader};

use walrus::pg::walparser::{WAL_PAGE_SIZE, WalParser};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PAGE_BYTES: usize = WAL_PAGE_SIZE as usize;

fn main() -> Result<(), Box<dyn Error>> {
    let (mut parser, mut count) = (WalParser::new(), 0);
    for path in std::env::args_os().skip(1) {
        let mut segment = BufReader::with_capacity(32 * PAGE_BYTES, File::open(path)?);
        while let Some(page) = segment.fill_buf()?.first_chunk::<PAGE_BYTES>() {
            count += black_box(parser.parse_records_from_page(page)?.1).len();
            segment.consume(PAGE_BYTES);
        }
    }
    println!("{count}");
    Ok(())
}
