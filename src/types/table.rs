//! Two lists of named parts, matched by name and laid side by side.

use crate::refusal::{Comparison, Row};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, VecDeque};
use std::hash::Hash;

/// A table with more rows than this shows only the changes and their neighbours.
const SHORT_TABLE: usize = 16;
/// One inserted field moves all that follow; a few of those make the point.
const MOVES_SHOWN: usize = 4;

/// A field, enumerator, variant, vtable slot or parameter, as one side has it.
pub(super) struct Cell {
    /// Where it is. Rows are sorted by this.
    pub order: i128,
    pub key: String,
    pub text: String,
}

/// For each of `new`, its index in `old`. Repeated names are matched in order.
pub(super) fn match_names<K: Hash + Eq>(old: &[K], new: &[K]) -> Vec<Option<usize>> {
    if old == new {
        return (0..new.len()).map(Some).collect();
    }
    let mut places: FxHashMap<&K, VecDeque<usize>> = FxHashMap::default();
    for (index, name) in old.iter().enumerate() {
        places.entry(name).or_default().push_back(index);
    }
    new.iter().map(|name| places.get_mut(name)?.pop_front()).collect()
}

/// What became of one of the new parts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Fate {
    /// Its index among the old parts.
    pub was: Option<usize>,
    pub same_type: bool,
}

pub(super) fn side_by_side(key: &str, old: Vec<Cell>, new: Vec<Cell>, fates: &[Fate]) -> Comparison {
    let mut kept = vec![false; old.len()];
    let mut places: BTreeMap<i128, (Vec<usize>, Vec<usize>)> = BTreeMap::new();
    for (index, cell) in old.iter().enumerate() {
        places.entry(cell.order).or_default().0.push(index);
    }
    for (index, (cell, fate)) in new.iter().zip(fates).enumerate() {
        places.entry(cell.order).or_default().1.push(index);
        fate.was.into_iter().for_each(|was| kept[was] = true);
    }
    let mut rows = Vec::new();
    for (olds, news) in places.values() {
        for line in 0..olds.len().max(news.len()) {
            let mut row = Row::default();
            let mut notes = Vec::new();
            if let Some(&index) = olds.get(line) {
                (row.key, row.running) = (old[index].key.clone(), old[index].text.clone());
                notes.extend((!kept[index]).then(|| "removed".to_owned()));
            }
            if let Some(&index) = news.get(line) {
                (row.key, row.patch) = (new[index].key.clone(), new[index].text.clone());
                let was = fates[index].was.map(|was| &old[was]);
                notes.extend(was.is_none().then(|| "added".to_owned()));
                notes.extend(was.filter(|was| was.key != row.key).map(|was| format!("moved from {}", was.key)));
                notes.extend((was.is_some() && !fates[index].same_type).then(|| "changed".to_owned()));
            }
            row.note = notes.join(", ").replace("removed, added", "replaced");
            rows.push(row);
        }
    }
    Comparison { key: key.into(), rows: abridge(rows) }
}

fn abridge(rows: Vec<Row>) -> Vec<Row> {
    if rows.len() <= SHORT_TABLE {
        return rows;
    }
    let mut moves = 0;
    let telling = rows.iter().map(|row| {
        let only_moved = row.note.starts_with("moved") && !row.note.ends_with("changed");
        moves += usize::from(only_moved);
        !row.note.is_empty() && (!only_moved || moves <= MOVES_SHOWN)
    });
    let telling: Vec<bool> = telling.collect();
    let gap = Row { key: "...".into(), ..Row::default() };
    let mut shown = Vec::new();
    for (index, row) in rows.into_iter().enumerate() {
        if telling.iter().skip(index.saturating_sub(1)).take(3).any(|&telling| telling) {
            shown.push(row);
        } else if shown.last() != Some(&gap) {
            shown.push(gap.clone());
        }
    }
    shown
}

/// A row for a property of the whole, if it changed.
pub(super) fn changed_row(key: &str, old: impl ToString, new: impl ToString) -> Option<Row> {
    let (running, patch) = (old.to_string(), new.to_string());
    (running != patch).then(|| Row { key: key.into(), running, patch, note: "changed".into() })
}
