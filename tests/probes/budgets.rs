//! The target never waits for the reader, and every call that is not shown is counted.

use crate::{column, dropped, during, interrupt, shop, signal, start};
use nix::sys::signal::Signal;
use serde_json::json;
use std::time::Instant;

#[test]
fn calls_beyond_the_rate_are_counted() {
    let (_fixture, mut target) = shop();
    for filter in ["", "--when 'return == 100'"] {
        let began = Instant::now();
        let seen = during(&mut target, &format!("watch price --json --rate 10 {filter}"), 100_000);
        let shown = seen.json().len() as u64;
        assert!((10..=10 * (2 + began.elapsed().as_secs())).contains(&shown), "{shown}");
        assert_eq!(shown + dropped(&seen, "over_rate"), 100_000);
    }
}

#[test]
fn calls_that_are_filtered_out_cost_no_token() {
    let (_fixture, mut target) = shop();
    let seen = during(&mut target, "watch price --json --rate 2 --when 'n == 5 || n == 99999'", 100_000);
    assert_eq!((column(&seen, "/args/n"), dropped(&seen, "over_rate")), (json!([5, 99999]), 0));
}

#[test]
fn a_reader_that_falls_behind_loses_the_oldest_and_says_how_many() {
    let (_fixture, mut target) = shop();
    let running = start(&target, "watch price --json --rate 0 --show n");
    signal(&running, Signal::SIGSTOP);
    assert_eq!(target.ask(100_000), "100");
    signal(&running, Signal::SIGCONT);
    let seen = interrupt(running);
    let shown = Vec::from_iter(seen.json().iter().map(|call| call["args"]["n"].as_u64().unwrap()));
    assert!(shown.is_sorted() && shown.last() == Some(&99_999) && dropped(&seen, "overwritten") > 0);
    assert_eq!(shown.len() as u64 + dropped(&seen, "overwritten"), 100_000);
}

#[test]
fn monitor_counts_every_call_of_every_thread() {
    let (_fixture, mut target) = shop();
    let seen = during(&mut target, "monitor price --json --interval 10ms", -3).json();
    let (total, intervals) = seen.split_last().unwrap();
    let sum = |lines: &[serde_json::Value]| lines.iter().map(|line| line["calls"].as_u64().unwrap()).sum::<u64>();
    assert_eq!((&total["total"], &total["calls"]), (&json!(true), &json!(1_000_000)));
    assert!(sum(intervals) <= 1_000_000 && sum(total["histogram"].as_array().unwrap()) == 1_000_000);
}

#[test]
fn memory_is_given_back_and_mappings_do_not_pile_up() {
    let (_fixture, mut target) = shop();
    let mut sizes = Vec::new();
    for _ in 0..3 {
        during(&mut target, "watch price --rate 0 --show n", 50_000);
        let status = target.proc("status");
        let anonymous = status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap();
        sizes.push((target.proc("maps").lines().count(), anonymous.parse::<u64>().unwrap()));
    }
    assert!(sizes[2].0 == sizes[0].0 && sizes[2].1 < 700, "{sizes:?}");
}
