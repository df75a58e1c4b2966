//! Which function or variable of the patch is which of the module.
//!
//! Symbols are grouped by the part of their name that survives a rebuild. Most groups pair off by
//! name and file; the rest go by DWARF identity, and then by what their code looks like.

use super::kind::{self, Kind};
use crate::dwarf::Entity;
use crate::elf::{Reach, Symbol};
use crate::program::{Class, Id, Program, Target, names};
use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet, FxHasher};
use std::borrow::Cow;
use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};

#[derive(Default)]
pub struct Matching {
    to_new: Vec<Option<Id>>,
    to_old: Vec<Option<Id>>,
    /// Old functions that may have another counterpart than the one given, if one is.
    pub doubtful: FxHashSet<Id>,
    /// Those of them that are closures whose code is now at another position. They moved, or swapped their bodies.
    pub displaced: FxHashSet<Id>,
    /// Old code that was several functions folded into one, with the new ones.
    pub split: Vec<(Id, Vec<Id>)>,
    /// New items that could be any of several old ones.
    pub ambiguous: FxHashMap<Id, Vec<Id>>,
    /// The names of the source files that the patch's functions have in the module.
    pub homes: FxHashSet<String>,
}

impl Matching {
    pub fn new(old: &Program, new: &Program, kind: Kind) -> Result<Self> {
        let mut matcher = Matcher { old, new, kind, pairs: Vec::new(), strangers: Vec::new(), result: Self::default() };
        for group in groups(old, new)? {
            matcher.pair_group(group)?;
        }
        matcher.pair_strangers()?;
        Ok(matcher.finish())
    }

    pub fn new_of(&self, old: Id) -> Option<Id> {
        self.to_new[old.index()]
    }

    pub fn old_of(&self, new: Id) -> Option<Id> {
        self.to_old[new.index()]
    }

    pub fn split_pairs(&self) -> impl Iterator<Item = (Id, Id)> {
        self.split.iter().flat_map(|(old, twins)| twins.iter().map(|&twin| (*old, twin)))
    }

    /// Every old item that has a counterpart, with it.
    pub fn pairs(&self, old: &Program) -> impl Iterator<Item = (Id, Id)> {
        old.ids().filter_map(|id| Some((id, self.new_of(id)?)))
    }
}

#[derive(Clone, Copy)]
struct Member<'a> {
    id: Id,
    symbol: &'a Symbol<'a>,
}

#[derive(Clone, Default)]
struct Group<'a> {
    olds: Vec<Member<'a>>,
    news: Vec<Member<'a>>,
}

impl Group<'_> {
    fn is_open(&self) -> bool {
        !self.olds.is_empty() && !self.news.is_empty()
    }

    fn is_couple(&self) -> bool {
        self.olds.len() == 1 && self.news.len() == 1
    }

    fn any_name(&self, test: fn(&str) -> bool) -> bool {
        self.olds.iter().chain(&self.news).any(|member| test(member.symbol.name))
    }
}

fn members<'a>(program: &Program<'a>) -> impl Iterator<Item = ((Class, Cow<'a, str>), Member<'a>)> {
    let is_matchable = |&id: &Id| match program[id].class {
        Class::Code => program.is_entry(id),
        class => !matches!(class, Class::Copy(_)),
    };
    program.ids().filter(is_matchable).flat_map(move |id| {
        let class = program[id].class;
        // Each file that includes <iostream> has its own `__ioinit`, which holds nothing.
        let named = program[id].symbols.iter().filter(|symbol| !symbol.name.ends_with(".localalias"));
        let named =
            named.filter(|symbol| !symbol.name.starts_with("_ZStL8__ioinit") && !symbol.name.contains("hotfix_on_"));
        named.map(move |symbol| ((class, names::stem(symbol.name, class == Class::Code)), Member { id, symbol }))
    })
}

fn groups<'a>(old: &Program<'a>, new: &Program<'a>) -> Result<impl Iterator<Item = Group<'a>>> {
    let [olds, news] = super::both(super::is_large(new.binary), |side| Ok(Vec::from_iter(members([old, new][side]))))?;
    let (mut index, mut groups) = (FxHashMap::with_capacity_and_hasher(news.len(), Default::default()), Vec::new());
    for (key, member) in news {
        let at = *index.entry(key).or_insert(groups.len());
        groups.resize_with(groups.len().max(at + 1), Group::default);
        groups[at].news.push(member);
    }
    for (key, member) in olds {
        if let Some(&at) = index.get(&key) {
            groups[at].olds.push(member);
        }
    }
    Ok(groups.into_iter().filter(Group::is_open))
}

struct Matcher<'p, 'a> {
    old: &'p Program<'a>,
    new: &'p Program<'a>,
    kind: Kind,
    pairs: Vec<(Id, Id)>,
    /// What is left of groups whose new members are from files that the old ones are not.
    strangers: Vec<Group<'a>>,
    result: Matching,
}

impl<'a> Matcher<'_, 'a> {
    fn pair_group(&mut self, group: Group<'a>) -> Result<()> {
        let name_and_file =
            |_: &Program, member: Member<'a>| Ok((names::plain(member.symbol.name), member.symbol.file));
        let name = |_: &Program, member: Member<'a>| Ok(names::plain(member.symbol.name));
        let (is_rust, is_positional) = (group.any_name(names::is_rust), group.any_name(names::is_positional));
        let class = self.new[group.news[0].id].class;
        if group.is_couple() && !is_positional {
            let (old, new) = (group.olds[0].symbol, group.news[0].symbol);
            if names::plain(old.name) == names::plain(new.name) && (is_rust || old.file == new.file) {
                self.pair_all(&group);
                return Ok(());
            }
        }
        if self.kind == Kind::ForeignCrate {
            return self.pair_unique(group, name).map(drop);
        }
        let rest = if is_rust {
            // A name holds only if none in its group has come or gone, since closures are numbered.
            let before = self.pairs.len();
            // Closures that trade places keep their names, but not their shapes.
            let shape = |program: &Program, member: Member| {
                (is_positional && class == Class::Code).then(|| shape(program, member.id))
            };
            let rest =
                self.pair_unique(group.clone(), |program, it| Ok((name_and_file(program, it)?, shape(program, it))))?;
            let rest = self.pair_unique(rest, |program, it| Ok((name(program, it)?, shape(program, it))))?;
            if rest.olds.is_empty() && rest.news.is_empty() {
                return Ok(());
            }
            self.pairs.truncate(before);
            group
        } else if !is_positional {
            self.pair_unique(group, name_and_file)?
        } else if class != Class::Code {
            let rest = self.pair_unique(group, |program, member| {
                // What C++ names of one group differ in is their position, and that must not decide who gets a value.
                let is_numbered = class != Class::Constant && member.symbol.name.starts_with("_Z");
                let name = (!is_numbered).then(|| names::without_number(member.symbol.name));
                let users = program.users(member.id).map(|user| {
                    let symbol = names::base(program[user].symbol());
                    match is_numbered && names::is_positional(symbol) {
                        true => (names::stem(symbol, true), shape(program, user)),
                        false => (symbol.into(), 0),
                    }
                });
                Ok((name, member.symbol.file, users.collect::<BTreeSet<_>>()))
            })?;
            // What is left of the compiler's own constants compares by content.
            if class == Class::Constant && !rest.any_name(names::has_identity) { Group::default() } else { rest }
        } else {
            group
        };
        if rest.is_open() { self.pair_by_source(rest, is_rust) } else { Ok(()) }
    }

    fn pair_by_source(&mut self, group: Group<'a>, is_rust: bool) -> Result<()> {
        let is_code = self.new[group.news[0].id].class == Class::Code;
        if is_rust
            && group.is_couple()
            && is_code
            && shape(self.old, group.olds[0].id) == shape(self.new, group.news[0].id)
        {
            self.pair_all(&group);
            return Ok(());
        }
        let described = |program: &Program, members: &[Member]| -> Result<bool> {
            members.iter().try_fold(true, |all, member| Ok(all && program.entity(member.id)?.is_some()))
        };
        // A C++ symbol already spells out its scope.
        let use_scope = (is_rust || !group.any_name(|name| name.starts_with("_Z") || name.starts_with("_GLOBAL__")))
            && described(self.old, &group.olds)?
            && described(self.new, &group.news)?;
        let identity = |program: &Program, member: Member| {
            Ok(if use_scope { program.entity(member.id)?.map(|entity| source_name(&entity)) } else { None })
        };
        for (name, class) in self.classes(group, identity)? {
            let is_positional = class.any_name(names::is_positional) || name.is_some_and(|name| name.contains('#'));
            if is_rust {
                self.pair_alike(class, is_positional)?;
            } else if class.is_open() {
                self.pair_by_file(class, is_positional)?;
            }
        }
        Ok(())
    }

    /// Pairs members of one scope and name. Builds in different folders agree only on the ends of paths.
    fn pair_by_file(&mut self, mut group: Group<'a>, is_positional: bool) -> Result<()> {
        let is_external = |program: &Program, member: Member| {
            let by_symbol = member.symbol.reach == Reach::Everyone;
            Ok(by_symbol || program.entity(member.id)?.is_some_and(|entity| entity.external))
        };
        for (external, class) in self.classes(std::mem::take(&mut group), is_external)? {
            self.pair_or_keep(class, external, is_positional, &mut group)?;
        }
        for depth in [usize::MAX, 3, 2, 1] {
            let ending = |program: &Program, member: Member| {
                Ok(program.source_file(member.id)?.rsplit('/').take(depth).collect::<Vec<_>>().join("/"))
            };
            for (_, class) in self.classes(std::mem::take(&mut group), ending)? {
                let files = self.classes(class.clone(), |program, member| program.source_file(member.id))?;
                let count = |side: fn(&Group) -> usize| files.iter().filter(|(_, file)| side(file) > 0).count();
                let is_one_file = count(|file| file.olds.len()) == 1 && count(|file| file.news.len()) == 1;
                if depth == 1 && class.is_open() && !is_one_file {
                    self.give_up(&class);
                } else {
                    self.pair_or_keep(class, is_one_file, is_positional, &mut group)?;
                }
            }
        }
        if group.is_open() && self.kind == Kind::Excerpt {
            self.strangers.push(group);
        }
        Ok(())
    }

    fn pair_or_keep(&mut self, class: Group<'a>, pair: bool, is_positional: bool, rest: &mut Group<'a>) -> Result<()> {
        if pair && class.is_open() {
            return self.pair_alike(class, is_positional);
        }
        rest.olds.extend(class.olds);
        rest.news.extend(class.news);
        Ok(())
    }

    /// Pairs members that the source does not tell apart: closures, and copies of one function.
    fn pair_alike(&mut self, mut group: Group<'a>, is_positional: bool) -> Result<()> {
        if !group.is_open() || group.is_couple() {
            self.pair_all(&group);
            return Ok(());
        }
        let is_code = self.new[group.news[0].id].class == Class::Code;
        let (resized, any_new) = (group.olds.len() != group.news.len(), group.news[0].id);
        if is_code && is_positional && resized {
            self.result.doubtful.extend(group.olds.iter().map(|member| member.id));
        }
        if is_code && is_positional && !resized && self.pair_in_place(&group)? {
            return Ok(());
        }
        let name = |member: Member<'a>| names::plain(member.symbol.name);
        if is_code {
            group = self.pair_unique(group, |program, it| Ok((name(it), it.symbol.file, shape(program, it.id))))?;
            group = self.pair_unique(group, |program, it| Ok((name(it), shape(program, it.id))))?;
            for (_, class) in self.classes(std::mem::take(&mut group), |program, it| Ok(shape(program, it.id)))? {
                let count = class.olds.len().min(class.news.len());
                self.pair_all(&class);
                group.olds.extend(&class.olds[count..]);
                group.news.extend(&class.news[count..]);
            }
            group = self.pair_unique(group, |_, it| Ok((name(it), it.symbol.file)))?;
        }
        if is_code && !is_positional {
            // Copies are interchangeable, and one that a pointer may lead to must not stay behind.
            let open = group.olds.iter().skip(group.news.len()).filter(|member| self.old.is_open(member.id));
            self.pairs.extend(open.map(|member| (member.id, group.news.first().map_or(any_new, |new| new.id))));
        } else if group.olds.len() != group.news.len() && group.is_open() {
            self.give_up(&group);
            return Ok(());
        } else if !group.is_open() {
            group.olds.iter().for_each(|gone| _ = self.result.doubtful.remove(&gone.id));
        }
        for (program, members) in [(self.old, &mut group.olds), (self.new, &mut group.news)] {
            let lines = members.iter().map(|&it| Ok((program.place(it.id)?.map(|place| place.line), it)));
            let mut lines = lines.collect::<Result<Vec<_>>>()?;
            lines.sort_by_key(|(line, member)| (*line, member.symbol.name.len(), member.symbol.name));
            *members = lines.into_iter().map(|(_, member)| member).collect();
        }
        self.pair_all(&group);
        Ok(())
    }

    /// Pairs equally many closures by position, unless the code of some is now at another.
    fn pair_in_place(&mut self, group: &Group) -> Result<bool> {
        let (Some(olds), Some(news)) = (by_position(self.old, &group.olds)?, by_position(self.new, &group.news)?)
        else {
            return Ok(false);
        };
        let shapes = olds.iter().zip(&news).map(|(&old, &new)| (old, shape(self.old, old), shape(self.new, new)));
        let changed: Vec<_> = shapes.filter(|(_, before, after)| before != after).collect();
        let arrivals: FxHashSet<_> = changed.iter().map(|&(.., after)| after).collect();
        if changed.iter().any(|(_, before, _)| arrivals.contains(before)) {
            self.result.doubtful.extend(changed.iter().map(|&(old, ..)| old));
            self.result.displaced.extend(changed.iter().map(|&(old, ..)| old));
            return Ok(false);
        }
        self.pairs.extend(olds.into_iter().zip(news));
        Ok(true)
    }

    /// A part comes from a file of its own, so there a unique name is enough.
    fn pair_strangers(&mut self) -> Result<()> {
        if self.kind != Kind::Excerpt {
            return Ok(());
        }
        let known = kind::files(self.old);
        let mut crowded = Vec::new();
        for mut group in std::mem::take(&mut self.strangers) {
            let news = group.news.iter().map(|&member| Ok((member, self.new.source_file(member.id)?)));
            let news = news.collect::<Result<Vec<_>>>()?.into_iter();
            group.news = news.filter(|(_, file)| !known.contains(file_name(file))).map(|(member, _)| member).collect();
            if group.is_couple() { self.pair_all(&group) } else { crowded.push(group) }
        }
        for &(old, new) in self.pairs.iter().filter(|&&(old, _)| self.old[old].class == Class::Code) {
            if !self.new.source_file(new)?.is_empty() && !self.new[new].symbols[0].weak {
                self.result.homes.insert(self.old.source_file(old)?);
            }
        }
        for group in crowded.into_iter().filter(Group::is_open) {
            let at_home = self.classes(group.clone(), |program, member| {
                Ok(std::ptr::eq(program, self.new) || self.result.homes.contains(&program.source_file(member.id)?))
            })?;
            match at_home.into_iter().find(|(at_home, class)| *at_home && class.is_couple()) {
                Some((_, class)) => self.pair_all(&class),
                None => self.give_up(&group),
            }
        }
        Ok(())
    }

    fn give_up(&mut self, group: &Group) {
        let olds: Vec<_> = group.olds.iter().map(|member| member.id).collect();
        self.result.doubtful.extend(&olds);
        self.result.ambiguous.extend(group.news.iter().map(|member| (member.id, olds[..olds.len().min(8)].to_vec())));
    }

    /// Pairs members in order, as far as both sides go.
    fn pair_all(&mut self, group: &Group) {
        self.pairs.extend(group.olds.iter().zip(&group.news).map(|(old, new)| (old.id, new.id)));
    }

    /// Pairs the members that have a key to themselves, and returns the others.
    fn pair_unique<K: Hash + Eq + Clone>(
        &mut self,
        group: Group<'a>,
        key: impl Fn(&Program<'a>, Member<'a>) -> Result<K>,
    ) -> Result<Group<'a>> {
        let mut rest = Group::default();
        for (_, class) in self.classes(group, key)? {
            let is_couple = class.is_couple();
            self.pair_or_keep(class, is_couple, false, &mut rest)?;
        }
        Ok(rest)
    }

    /// Splits a group by a key, in order of first appearance.
    fn classes<K: Hash + Eq + Clone>(
        &self,
        group: Group<'a>,
        key: impl Fn(&Program<'a>, Member<'a>) -> Result<K>,
    ) -> Result<Vec<(K, Group<'a>)>> {
        let (mut index, mut classes) = (FxHashMap::default(), Vec::<(K, Group)>::new());
        for (program, members, is_old) in [(self.old, group.olds, true), (self.new, group.news, false)] {
            for member in members {
                let at = *index.entry(key(program, member)?).or_insert_with_key(|key| {
                    classes.push((key.clone(), Group::default()));
                    classes.len() - 1
                });
                if is_old { &mut classes[at].1.olds } else { &mut classes[at].1.news }.push(member);
            }
        }
        Ok(classes)
    }

    fn finish(mut self) -> Matching {
        let mut result = self.result;
        result.to_new = vec![None; self.old.ids().count()];
        result.to_old = vec![None; self.new.ids().count()];
        self.pairs.sort_unstable();
        self.pairs.dedup();
        for pairs in self.pairs.chunk_by(|a, b| a.0 == b.0) {
            let (old, new) = pairs[0];
            if pairs.len() == 1 {
                result.to_new[old.index()] = Some(new);
                result.to_old[new.index()].get_or_insert(old);
            } else if self.old[old].class == Class::Code {
                result.split.push((old, pairs.iter().map(|&(_, new)| new).collect()));
            } else if self.old[old].class != Class::Constant {
                result.ambiguous.extend(pairs.iter().map(|&(_, new)| (new, vec![old])));
            }
        }
        result
    }
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Scope and name, without the numbers that closures and `impl` blocks get by position.
fn source_name(entity: &Entity) -> String {
    names::without_positions(&entity.qualified_name()).replace("{impl#}", "{impl}")
}

/// Closures in the order of their numbers, if each has its own. Rust's are only in the debug info.
fn by_position(program: &Program, members: &[Member]) -> Result<Option<Vec<Id>>> {
    let mut numbered = Vec::new();
    for member in members {
        let name = match names::is_rust(member.symbol.name) {
            true => program.entity(member.id)?.map(|entity| entity.qualified_name()).unwrap_or_default(),
            false => names::without_number(member.symbol.name).into(),
        };
        numbered.push(((name.len(), name), member.id));
    }
    numbered.sort_unstable();
    let are_distinct = numbered.is_sorted_by(|a, b| a.0 < b.0);
    Ok(are_distinct.then(|| numbered.into_iter().map(|(_, id)| id).collect()))
}

/// Equal for functions that have the same instructions and use the same names.
pub fn shape(program: &Program, id: Id) -> u64 {
    shape_within(program, id, &mut 64)
}

/// The wrappers of two closures differ only in the closure that they end up calling, so such callees count too.
fn shape_within(program: &Program, id: Id, budget: &mut u32) -> u64 {
    let (span, mut hasher) = (program[id].span, FxHasher::default());
    let (bytes, mut from) = (program.bytes(span), 0);
    for reference in program.references(id) {
        let field = reference.at.since(span.start) as usize;
        bytes.get(from..field).hash(&mut hasher);
        from = field + reference.form.width() as usize;
        match program.target(reference) {
            Target::Item(to, 0)
                if *budget > 0 && reference.is_branch() && names::is_positional(program[to].symbol()) =>
            {
                *budget -= 1;
                shape_within(program, to, budget).hash(&mut hasher)
            }
            Target::Item(to, _) => names::stem(program[to].symbol(), true).hash(&mut hasher),
            Target::Import(symbol, _) => program.import_name(symbol).hash(&mut hasher),
            Target::Unnamed(address) if program.word_at(address).is_none() => {
                let start = program.bytes(program.extent(address)).iter().take_while(|&&byte| byte != 0);
                start.take(32).for_each(|byte| byte.hash(&mut hasher));
            }
            _ => {}
        }
    }
    bytes.get(from..).hash(&mut hasher);
    hasher.finish()
}
