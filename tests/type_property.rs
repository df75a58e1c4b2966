//! Generates C types, mutates some, and checks that `hotfix check` refuses exactly those that the compilers
//! themselves lay out differently. `PAIRS` and `SEED` in the environment make a longer or another run.

mod common;

use common::{hotfix, sh};
use fastrand::Rng;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;

const PAIRS_PER_FILE: usize = 50;

const INTEGERS: [&str; 9] =
    ["char", "unsigned char", "short", "unsigned short", "int", "unsigned", "long", "long long", "unsigned long"];
const OTHERS: [&str; 7] = ["_Bool", "float", "double", "long double", "__int128", "void *", "callback"];

#[derive(Clone)]
enum Type {
    Scalar(&'static str),
    Bits(&'static str, u32),
    Enum,
    /// An earlier record of the same family.
    Record(usize),
    Pointer(usize),
    /// An anonymous struct or union.
    Inline(Record),
}

#[derive(Clone)]
struct Field {
    name: u32,
    ty: Type,
    lengths: Vec<u32>,
    qualifier: &'static str,
}

#[derive(Clone)]
struct Record {
    is_union: bool,
    attribute: &'static str,
    fields: Vec<Field>,
}

/// An enum and some records, all of which the last record leads to.
#[derive(Clone)]
struct Family {
    enumerators: Vec<(u32, i64)>,
    records: Vec<Record>,
    may_pack: bool,
    names: u32,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Family {
    fn generate(rng: &mut Rng) -> Self {
        let mut family = Self { enumerators: Vec::new(), records: Vec::new(), may_pack: rng.bool(), names: 0 };
        let first = pick(rng, &[0, 0, -2, 254, 1 << 31]);
        family.enumerators = (first..first + rng.i64(1..4)).map(|value| (family.name(), value)).collect();
        for index in 0..rng.usize(1..4) {
            let mut record = family.record(rng, index, true);
            let link = match index.checked_sub(1) {
                Some(previous) if rng.bool() => Type::Record(previous),
                Some(previous) => Type::Pointer(previous),
                None => Type::Enum,
            };
            let link = Field { name: family.name(), ty: link, lengths: Vec::new(), qualifier: "" };
            record.fields.insert(rng.usize(..=record.fields.len()), link);
            family.records.push(record);
        }
        family
    }

    fn name(&mut self) -> u32 {
        self.names += 1;
        self.names
    }

    /// DWARF does not say `packed`, so a family is either packed in places or aligned in places.
    fn attribute(&self, rng: &mut Rng) -> &'static str {
        match self.may_pack {
            true => pick(rng, &["", "", "packed"]),
            false => pick(rng, &["", "", "", "aligned(4)", "aligned(32)"]),
        }
    }

    fn record(&mut self, rng: &mut Rng, index: usize, may_nest: bool) -> Record {
        let fields = (0..rng.usize(1..6)).map(|_| self.field(rng, index, may_nest)).collect();
        Record { is_union: rng.u8(..5) == 0, attribute: if may_nest { self.attribute(rng) } else { "" }, fields }
    }

    fn field(&mut self, rng: &mut Rng, index: usize, may_nest: bool) -> Field {
        let ty = match rng.u8(..12) {
            0..3 => {
                let (name, bits) =
                    pick(rng, &[("unsigned char", 8), ("int", 32), ("unsigned", 32), ("unsigned long", 64)]);
                Type::Bits(name, rng.u32(1..bits))
            }
            3 | 4 => Type::Scalar(pick(rng, &OTHERS)),
            5 if may_nest => Type::Inline(self.record(rng, index, false)),
            6 => Type::Pointer(rng.usize(..=index)),
            7 if index > 0 => Type::Record(rng.usize(..index)),
            _ => Type::Scalar(pick(rng, &INTEGERS)),
        };
        let dimensions = if matches!(ty, Type::Bits(..) | Type::Inline(_)) { 0 } else { pick(rng, &[0, 0, 0, 1, 2]) };
        Field { name: self.name(), ty, lengths: (0..dimensions).map(|_| rng.u32(1..4)).collect(), qualifier: "" }
    }

    /// Whether a mutation matters is for the compilers to say.
    fn mutate(&mut self, rng: &mut Rng) {
        let index = rng.usize(..self.records.len());
        let (extra, attribute, name) = (self.field(rng, index, false), self.attribute(rng), self.name());
        let mut record = &mut self.records[index];
        let kind = rng.u8(..12);
        if kind == 0 {
            record.attribute = attribute;
        }
        let mut at = rng.usize(..record.fields.len());
        if matches!(record.fields[at].ty, Type::Inline(_)) {
            let Type::Inline(inner) = &mut record.fields[at].ty else { unreachable!() };
            at = rng.usize(..inner.fields.len());
            record = inner;
        }
        let other = rng.usize(..record.fields.len());
        match (kind, &mut record.fields[at].ty) {
            (1, _) if !record.is_union => record.fields.insert(at + usize::from(rng.bool()), extra),
            (2 | 3, _) => record.fields.swap(at, other),
            (4, Type::Scalar(_) | Type::Bits(..)) if at != other => drop(record.fields.remove(at)),
            (5 | 6, Type::Scalar(name)) => *name = pick(rng, &[&INTEGERS[..], &OTHERS[..5]].concat()),
            (5 | 6, Type::Bits(_, width)) => *width = rng.u32(1..8),
            (7, Type::Bits(name, width)) if *width < 8 => *name = pick(rng, &["unsigned char", "unsigned", "int"]),
            (7, _) => record.fields[at].lengths.iter_mut().for_each(|length| *length = rng.u32(1..4)),
            (8, _) => record.fields[at].qualifier = "volatile",
            (9, _) => self.enumerators.push((name, self.enumerators[self.enumerators.len() - 1].1 + 1)),
            (10, _) => self.enumerators.iter_mut().skip(rng.usize(..3)).for_each(|(_, value)| *value += 1),
            _ => {}
        }
    }

    fn tag(&self, id: usize, index: usize) -> String {
        format!("{} t{id}_{index}", if self.records[index].is_union { "union" } else { "struct" })
    }

    fn members(&self, id: usize, record: &Record) -> String {
        let member = |field: &Field| {
            let lengths: String = field.lengths.iter().map(|length| format!("[{length}]")).collect();
            let declarator = format!("{} m{}{lengths}", field.qualifier, field.name);
            match &field.ty {
                Type::Scalar(name) => format!("{name} {declarator};\n"),
                Type::Bits(name, width) => format!("{name} {declarator} : {width};\n"),
                Type::Enum => format!("enum e{id} {declarator};\n"),
                Type::Record(index) => format!("{} {declarator};\n", self.tag(id, *index)),
                Type::Pointer(index) => format!("{} *{declarator};\n", self.tag(id, *index)),
                Type::Inline(inner) => {
                    format!("{} {{\n{}}};\n", if inner.is_union { "union" } else { "struct" }, self.members(id, inner))
                }
            }
        };
        record.fields.iter().map(member).collect()
    }

    /// The types, a function that takes the last, and with FACTS a function that prints their layout.
    fn source(&self, id: usize) -> String {
        let values: Vec<_> = self.enumerators.iter().map(|(name, value)| format!("E{id}_{name} = {value}")).collect();
        let mut text = format!("enum e{id} {{ {} }};\n", values.join(", "));
        let mut facts = format!("printf(\"{id} enum = %zu\\n\", sizeof(enum e{id}));\n");
        for (name, _) in &self.enumerators {
            writeln!(facts, "printf(\"{id} E{name} = %ld\\n\", (long)E{id}_{name});").unwrap();
        }
        for (index, record) in self.records.iter().enumerate() {
            let tag = self.tag(id, index);
            writeln!(text, "{tag} {{\n{}}} __attribute__(({}));", self.members(id, record), record.attribute).unwrap();
            let alignment = if self.may_pack { "0L".into() } else { format!("_Alignof({tag})") };
            writeln!(facts, "printf(\"{id} t{index} = %zu %zu\\n\", sizeof({tag}), {alignment});").unwrap();
            field_facts(&mut facts, id, &tag, record);
        }
        let top = self.tag(id, self.records.len() - 1);
        format!(
            "{text}long f{id}({top} *p) {{ return p ? {id} + FIX * 9999 : -1; }}\n\
             #ifdef FACTS\n__attribute__((constructor)) static void facts{id}(void) {{\n{facts}}}\n#endif\n"
        )
    }
}

fn field_facts(facts: &mut String, id: usize, tag: &str, record: &Record) {
    for field in &record.fields {
        let name = format!("m{}", field.name);
        let first = format!("{name}{}", "[0]".repeat(field.lengths.len()));
        let row = format!("{name}{}", "[0]".repeat(field.lengths.len().min(1)));
        match &field.ty {
            Type::Inline(inner) => field_facts(facts, id, tag, inner),
            Type::Bits(..) => writeln!(facts, "BITS({id}, {tag}, {name});").unwrap(),
            // The sign of an enum follows from its values.
            Type::Enum => writeln!(facts, "printf(\"{id} {name} = %zu\\n\", offsetof({tag}, {name}));").unwrap(),
            _ => writeln!(facts, "FIELD({id}, {tag}, {name}, {row}, {first});").unwrap(),
        }
    }
}

const PRELUDE: &str = r#"
typedef long (*callback)(int, ...);
#ifdef FACTS
#include <stddef.h>
#include <stdio.h>
#define KIND(x) _Generic((x), _Bool: 'b', float: 'f', double: 'f', long double: 'f', void *: 'p', callback: 'c', \
    unsigned char: 'u', unsigned short: 'u', unsigned: 'u', unsigned long: 'u', default: 's')
#define FIELD(id, T, m, row, first) { static T v; printf(#id " " #m " = %zu %zu %zu %zu %c\n", offsetof(T, m), \
    sizeof v.m, sizeof v.row, sizeof v.first, KIND(v.first)); }
#define BITS(id, T, m) { static T v; v.m = -1; printf(#id " " #m " = %d", v.m < 0); \
    for (size_t bit = 0; bit < 8 * sizeof v; bit++) if (((volatile char *)&v)[bit / 8] >> bit % 8 & 1) printf(" %zu", bit); \
    puts(""); }
int main(void) {}
#endif
"#;

type Facts = BTreeMap<String, String>;

/// Builds one side as a library, and returns what its compiler says of each family.
fn build(folder: &Path, fix: u8, families: &[Family], compiler: &str) -> Vec<Facts> {
    let sources = families.iter().enumerate().map(|(id, family)| family.source(id));
    std::fs::write(folder.join("types.c"), sources.fold(PRELUDE.to_owned(), |all, one| all + &one)).unwrap();
    let compile = format!("{compiler} -w -DFIX={fix} types.c");
    let printed =
        sh(folder, &format!("{compile} -O1 -shared -fPIC -o {fix}.so && {compile} -DFACTS -o facts && ./facts"));
    let mut facts = vec![Facts::new(); families.len()];
    for line in printed.lines() {
        let (id, (name, value)) = line.split_once(' ').map(|(id, rest)| (id, rest.split_once(" = ").unwrap())).unwrap();
        facts[id.parse::<usize>().unwrap()].insert(name.into(), value.into());
    }
    facts
}

/// Only appended enumerators are no change.
fn differ(old: &Facts, new: &Facts) -> bool {
    old.iter().any(|(name, value)| new.get(name) != Some(value))
        || new.keys().any(|name| !old.contains_key(name) && !name.starts_with('E'))
}

fn agrees_with(compilers: &[&str]) {
    let setting = |name, default: usize| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (pairs, seed) = (setting("PAIRS", 100), setting("SEED", 1));
    let mut changed = 0;
    for file in 0..pairs.div_ceil(PAIRS_PER_FILE) {
        let rng = &mut Rng::with_seed((seed * 1_000_000 + file) as u64);
        let old: Vec<_> = (0..PAIRS_PER_FILE).map(|_| Family::generate(rng)).collect();
        let mut new = old.clone();
        new.iter_mut().for_each(|family| (0..rng.u8(1..3)).for_each(|_| family.mutate(rng)));
        let folder = tempfile::tempdir().unwrap();
        let [old_compiler, new_compiler] = [(); 2].map(|()| pick(rng, compilers));
        let (was, is) = (build(folder.path(), 0, &old, old_compiler), build(folder.path(), 1, &new, new_compiler));

        let outcome = hotfix("check --json").args(["0.so", "1.so"].map(|name| folder.path().join(name))).run().exits(3);
        let report = outcome.json().remove(0);
        let violations = report["violations"].as_array().unwrap_or_else(|| panic!("{report}"));
        let function = |violation: &serde_json::Value| violation["path"][0].as_str().unwrap()[1..].parse().unwrap();
        let refused: BTreeSet<usize> = violations.iter().map(function).collect();
        for id in 0..PAIRS_PER_FILE {
            changed += usize::from(differ(&was[id], &is[id]));
            assert!(
                refused.contains(&id) == differ(&was[id], &is[id]),
                "file {file}, refused: {}\n{old_compiler}:\n{}{:?}\n{new_compiler}:\n{}{:?}",
                refused.contains(&id),
                old[id].source(id).split("#ifdef").next().unwrap(),
                was[id],
                new[id].source(id).split("#ifdef").next().unwrap(),
                is[id],
            );
        }
    }
    println!("{changed} of {pairs} pairs differ");
    assert!(changed > pairs / 4 && changed < pairs * 3 / 4, "the sample is lopsided");
}

#[test]
fn verdicts_agree_with_gcc() {
    agrees_with(&["gcc -gdwarf-4", "gcc -gdwarf-5"]);
}

#[test]
#[ignore = "needs clang"]
fn verdicts_agree_with_gcc_and_clang() {
    agrees_with(&["gcc -gdwarf-4", "gcc -gdwarf-5", "clang -gdwarf-4", "clang -gdwarf-5"]);
}
