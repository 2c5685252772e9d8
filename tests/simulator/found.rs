//! Faults that a seed has found, as scripts, since a seed's meaning changes with the simulator.

use walpump::wal::Oid;

use crate::LogFile;
use crate::schedule::{Schedule, Step};

const USES_ENUM: Oid = Oid(20_002);

/// A renamed label locks no table, so a load's snapshot can lack it although it is in WAL.
fn with_invisible_label(before: u32, is_captured: bool, meanwhile: impl FnOnce(&mut Schedule)) {
    let log = LogFile::new();
    let mut schedule = Schedule::new(1, log.emptied());
    (0..before).for_each(|number| schedule.turn(number));
    let who = schedule.source.begin();
    schedule.source.rename_label(who);
    schedule.source.is_shadow_closed = !is_captured;
    schedule.source.commit(who);
    schedule.source.open_shadow();
    meanwhile(&mut schedule);
    (0..20).for_each(|number| schedule.turn(number));
    schedule.come_to_rest();
}

#[test]
fn a_table_that_awaits_its_first_load_gets_a_label_that_is_not_yet_visible() {
    with_invisible_label(0, true, |schedule| {
        for step in [Step::Flush, Step::Capture, Step::Decode] {
            schedule.take_in_all(step);
        }
    });
}

#[test]
fn a_new_sink_gets_a_label_that_is_not_yet_visible() {
    with_invisible_label(20, true, |schedule| {
        (0..5).for_each(|number| schedule.turn(number));
        schedule.take_in_all(Step::AddSink);
    });
}

#[test]
fn a_reload_gets_a_label_that_is_not_yet_visible_although_nothing_is_stale_any_more() {
    with_invisible_label(20, true, |schedule| {
        let who = schedule.source.begin();
        schedule.source.rewrite(who, USES_ENUM);
        schedule.source.rewrite(who, Oid(20_004));
        schedule.source.commit(who);
        schedule.source.reveal(who, true);
        (0..5).for_each(|number| schedule.turn(number));
        schedule.run.reload(USES_ENUM, "request".into());
    });
}

#[test]
fn a_load_after_a_blind_span_gets_a_label_that_is_not_yet_visible() {
    with_invisible_label(20, false, |_| {});
}
