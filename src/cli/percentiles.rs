//! The pump's time per record, for other tools: an HdrHistogram log, and a chart.

use std::fmt::Write;
use std::time::Duration;

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use crate::telemetry::PumpStats;

const QUANTILES: [(f64, &str, &str); 4] = [
    (0.5, "p50", "#0b3d91"),
    (0.9, "p90", "#2a9d8f"),
    (0.99, "p99", "#e9a400"),
    (0.999, "p99.9", "#c1121f"),
];
const LEFT: f64 = 200.0;
const DECADE: f64 = 130.0;
const TOP: f64 = 70.0;
const ROW: f64 = 24.0;

/// One interval for the whole run, tagged by resource manager. Values are nanoseconds.
pub fn histogram_log(stats: &PumpStats, length: Duration) -> Vec<u8> {
    let (mut log, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
    let writer = IntervalLogWriterBuilder::new().begin_log_with(&mut log, &mut serializer);
    let mut writer = writer.expect("a Vec takes any bytes");
    for (rmgr, _, times) in stats.by_rmgr() {
        let written =
            writer.write_histogram(times, Duration::ZERO, length, Tag::new(&rmgr.to_string()));
        written.expect("a Vec takes any bytes");
    }
    log
}

/// A row of dots for each resource manager, on a logarithmic axis from 10 ns.
pub fn chart(stats: &PumpStats) -> String {
    let mut rows: Vec<_> = stats.by_rmgr().collect();
    rows.sort_by_key(|(_, counters, _)| !counters.records);
    let place = |nanoseconds: u64| LEFT + DECADE * (nanoseconds.max(10) as f64 / 10.0).log10();
    let longest = rows.iter().map(|(.., times)| times.value_at_quantile(0.999)).max().unwrap_or(0);
    let decades = longest.max(1000).ilog10() + 1;
    let (width, bottom) = (place(10u64.pow(decades)) + 50.0, TOP + ROW * rows.len() as f64);
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{:.0}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/><text x="12" y="22" font-size="15">Pump time per record, by resource manager (records)</text>
"##,
        bottom + 30.0
    );
    for (index, (_, name, colour)) in QUANTILES.iter().enumerate() {
        let x = LEFT + 70.0 * index as f64;
        _ = writeln!(
            svg,
            r#"<circle cx="{x}" cy="44" r="5" fill="{colour}"/><text x="{}" y="48">{name}</text>"#,
            x + 9.0
        );
    }
    for power in 1..=decades {
        let (x, unit) = (place(10u64.pow(power)), ["ns", "µs", "ms", "s"][power as usize / 3]);
        _ = writeln!(svg, r##"<path d="M{x:.0} {}V{bottom}" stroke="#ddd"/>"##, TOP - 12.0);
        let (y, number) = (bottom + 16.0, 10u32.pow(power % 3));
        _ = writeln!(
            svg,
            r#"<text x="{x:.0}" y="{y}" text-anchor="middle">{number} {unit}</text>"#
        );
    }
    for (index, (rmgr, counters, times)) in rows.iter().enumerate() {
        let (y, records) = (TOP + ROW * index as f64, indicatif::HumanCount(counters.records));
        _ = writeln!(
            svg,
            r#"<text x="{}" y="{}" text-anchor="end">{rmgr} ({records})</text>"#,
            LEFT - 12.0,
            y + 4.0
        );
        for (quantile, _, colour) in QUANTILES.iter().rev() {
            let x = place(times.value_at_quantile(*quantile));
            _ = writeln!(svg, r#"<circle cx="{x:.1}" cy="{y}" r="5" fill="{colour}"/>"#);
        }
    }
    svg + "</svg>\n"
}
