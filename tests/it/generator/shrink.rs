//! Cuts a failing script down to the steps that matter.

use std::time::{Duration, Instant};

use crate::support::setting;

/// `fails` runs a script, and if it fails, returns the steps that had any effect.
pub fn shortest<T: Clone>(
    mut steps: Vec<T>,
    mut fails: impl FnMut(&[T]) -> Option<Vec<T>>,
) -> Vec<T> {
    let until = Instant::now() + Duration::from_secs(setting("WALPUMP_SHRINK_SECONDS", 120));
    let mut cut = steps.len();
    while cut > 1 {
        cut = cut.min(steps.len()).div_ceil(2);
        let mut at = 0;
        while at < steps.len() && Instant::now() < until {
            match fails(&[&steps[..at], &steps[steps.len().min(at + cut)..]].concat()) {
                Some(fewer) if fewer.len() < steps.len() => steps = fewer,
                _ => at += cut,
            }
        }
    }
    steps
}

#[test]
fn only_the_steps_that_cause_the_failure_are_left() {
    let fails =
        |steps: &[u32]| [3, 40, 41].iter().all(|it| steps.contains(it)).then(|| steps.into());
    assert_eq!(shortest((0..100).collect(), fails), [3, 40, 41]);
}
