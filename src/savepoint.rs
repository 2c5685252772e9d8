//! Works out what the abort of a transaction or subtransaction takes back.

use std::vec::Drain;

use crate::wal::Xid;

/// Removes the items of `aborted` and its subtransactions, and yields them, oldest first.
///
/// `items` are of one top-level transaction, in WAL order or sorted by xid. A subtransaction gets
/// its xid after its parent, and nothing outside it writes until it ends. So what an abort takes
/// back is always the tail whose xids are `aborted` or later.
#[inline]
pub fn roll_back<T>(items: &mut Vec<T>, aborted: Xid, xid_of: impl Fn(&T) -> Xid) -> Drain<'_, T> {
    let last_kept = items.iter().rposition(|item| xid_of(item).precedes(aborted));
    items.drain(last_kept.map_or(0, |index| index + 1)..)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Copy, Debug)]
    enum Statement {
        Write,
        Savepoint,
        Release,
        Abort,
    }

    /// An open transaction or subtransaction, which owns its writes and those released into it.
    #[derive(Default)]
    struct Level {
        xid: Option<Xid>,
        writes: Vec<usize>,
    }

    fn statements() -> impl Strategy<Value = Vec<Statement>> {
        use Statement::*;
        let choices = vec![Write, Write, Savepoint, Savepoint, Release, Abort];
        prop::collection::vec(prop::sample::select(choices), 0..80)
    }

    proptest! {
        #[test]
        fn an_abort_takes_back_what_nested_transactions_would_across_wraparound(
            statements in statements(),
            xids_until_wraparound in 0..40u32,
        ) {
            let mut next = Xid(u32::MAX - xids_until_wraparound);
            let mut assign = || {
                next = next.next();
                next
            };
            let (mut open, mut log) = (vec![Level::default()], Vec::new());
            for (number, statement) in statements.into_iter().enumerate() {
                match statement {
                    Statement::Write => {
                        open.iter_mut().for_each(|it| _ = it.xid.get_or_insert_with(&mut assign));
                        let level = open.last_mut().unwrap();
                        level.writes.push(number);
                        log.push((level.xid.unwrap(), number));
                    }
                    Statement::Savepoint => open.push(Level::default()),
                    Statement::Release if open.len() == 1 => {}
                    Statement::Release => {
                        let released = open.pop().unwrap();
                        open.last_mut().unwrap().writes.extend(released.writes);
                    }
                    Statement::Abort => {
                        let aborted = std::mem::take(open.last_mut().unwrap());
                        let Some(xid) = aborted.xid else { continue };
                        let undone = roll_back(&mut log, xid, |&(xid, _)| xid);
                        prop_assert_eq!(Vec::from_iter(undone.map(|it| it.1)), aborted.writes);
                    }
                }
                let kept = Vec::from_iter(open.iter().flat_map(|level| level.writes.clone()));
                prop_assert_eq!(Vec::from_iter(log.iter().map(|it| it.1)), kept);
            }
        }
    }
}
