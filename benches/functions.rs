//! Times the hot functions alone, on the records of a fixture. `perf/bench` times whole runs.

use std::hint::black_box;
use std::path::Path;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use walpump::catalog::Charset;
use walpump::decode::escape::json_string_content;
use walpump::decode::scalar::Scalar;
use walpump::runtime::ring;
use walpump::source::segments::WalDir;
use walpump::wal::crc::{self, Crc, Portable, WithCrc};
use walpump::wal::frame::{Framer, Records, Rejected, Span};
use walpump::wal::noop::Rewriter;
use walpump::wal::record;

/// Larger records are page images, whose cost is their size.
const SMALL_BYTES: usize = 512;

struct Small(Vec<Vec<u8>>);

impl Records for Small {
    fn record(&mut self, bytes: &mut [u8], _span: Span) -> Result<(), Rejected> {
        self.0.extend((bytes.len() < SMALL_BYTES).then(|| bytes.to_vec()));
        Ok(())
    }
}

fn small_records() -> Vec<Vec<u8>> {
    let dir = WalDir::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/pg17")).unwrap();
    let mut wal = dir.read_all().unwrap();
    let mut small = Small(Vec::new());
    Framer::new(dir.cluster(), dir.start(), None).walk(&mut wal, &mut small).unwrap();
    small.0
}

struct Check<'a>(&'a [Vec<u8>]);

impl WithCrc for Check<'_> {
    type Output = u32;

    #[inline(always)]
    fn run(self, crc: impl Crc) -> u32 {
        let mut all = 0;
        for record in self.0 {
            all ^= crc.record(record);
        }
        all
    }
}

struct Rewrite<'a>(&'a mut Rewriter, &'a mut [Vec<u8>]);

impl WithCrc for Rewrite<'_> {
    type Output = ();

    #[inline(always)]
    fn run(self, crc: impl Crc) {
        for record in self.1 {
            self.0.rewrite(crc, record);
        }
    }
}

fn pump(criterion: &mut Criterion) {
    let mut records = small_records();
    let mut group = criterion.benchmark_group("record");
    group.throughput(Throughput::Elements(records.len() as u64));
    group.bench_function("walk", |bencher| {
        let walk =
            |record: &Vec<u8>| record::walk(record, |block| _ = black_box(block.locator.file));
        bencher.iter(|| records.iter().for_each(|record| _ = black_box(walk(record))));
    });
    group.bench_function("crc", |bencher| bencher.iter(|| crc::with_fastest(Check(&records))));
    group.bench_function("portable crc", |bencher| bencher.iter(|| Check(&records).run(Portable)));
    let mut rewriter = Rewriter::default();
    group.bench_function("noop", |bencher| {
        bencher.iter(|| crc::with_fastest(Rewrite(&mut rewriter, &mut records)));
    });
}

fn rings(criterion: &mut Criterion) {
    let (producer, consumer) = ring((0..32).map(|_| 0u64));
    std::thread::spawn(move || {
        while let Some(batch) = consumer.take() {
            consumer.pass(batch);
        }
    });
    criterion.bench_function("ring/batch", |bencher| {
        bencher.iter(|| producer.send(producer.take().unwrap()));
    });
}

fn values(criterion: &mut Criterion) {
    let mut out = Vec::new();
    // 12345.6789, in numeric's short form.
    let numeric = [0x8201u16, 1, 2345, 6789].map(u16::to_le_bytes).concat();
    for (scalar, datum) in [
        (Scalar::Int8, &1_234_567_890_123i64.to_le_bytes()[..]),
        (Scalar::Float8, &(1e5f64 / 3.0).to_le_bytes()),
        (Scalar::Numeric, &numeric),
        (Scalar::Timestamptz, &852_100_946_903_123i64.to_le_bytes()),
        (Scalar::Uuid, &[0xA7; 16]),
    ] {
        criterion.bench_function(&format!("decode/{scalar:?}"), |bencher| {
            bencher.iter(|| {
                out.clear();
                black_box(scalar).print(black_box(datum), &Charset::Utf8, &mut out).unwrap();
            });
        });
    }
    for (name, text) in
        [("plain", "d41d8cd98f00b204e9800998ecf8427e"), ("quoted", r#"{"n": 1, "kind": "load"}"#)]
    {
        criterion.bench_function(&format!("encode/{name}"), |bencher| {
            bencher.iter(|| {
                out.clear();
                json_string_content(black_box(text.as_bytes()), &mut out);
            });
        });
    }
}

criterion_group!(benches, pump, rings, values);
criterion_main!(benches);
