//! Damaged and hostile files get a verdict or an error: never a panic, a hang or a heap without bound.
//! `ROUNDS` and `SEED` in the environment make a longer or another run of the fuzzer.

mod common;

use common::{Fixture, Form, Hotfix, PATIENCE, hotfix_path, sh};
use fastrand::Rng;
use gimli::constants as dw;
use gimli::write::{Address, AttributeValue, DwarfUnit, EndianVec, Sections, UnitEntryId};
use hotfix::elf::Binary;
use std::fs;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

const C: &str = r#"
#include <stdio.h>
enum state { IDLE, OPEN };
struct order { enum state state : 2; union { long price; char code[2][4]; }; struct order *next; struct shop *shop;
    long (*hook)(struct order, ...); } first;
static __thread long seen;
static const char *const names[] = {"none", FIX ? "one" : "uno"};
static long twice(long x) { return 2 * x + FIX; }
long answer(struct order *order, void *data)
{
    static long calls;
    switch (order->price) {
    case 1: return puts(names[order->state]); case 2: return seen++; case 3: return calls++;
    case 4: return first.price; case 5: return ((struct order *)data)->hook(*order);
    }
    return twice(order->next->price);
}
"#;

const CPP: &str = r#"
template <class T> struct Box { T *item; ~Box() { delete item; } };
struct Base { virtual ~Base() {} virtual long get() const { return FIX; } long Base::*field; };
namespace shop { struct Order : virtual Base { long get() const override { return price + FIX; } long price; }; }
template <class F> __attribute__((noinline)) long apply(F f) { return f(1); }
extern "C" long answer(long x)
{
    static Box<Base> box{new shop::Order};
    long y = x * x;
    try { if (x < 0) throw x; } catch (long) { return -1; }
    return apply([=](long z) { return box.item->get() + x + z
#if FIX
        + y
#endif
    ; });
}
"#;

const RUST: &str = r#"
//: flags -O -C prefer-dynamic
trait Pricing { fn price(&self, x: Option<u8>) -> u64; }
enum Plan { Flat(u64), Free }
impl Pricing for Plan {
    fn price(&self, x: Option<u8>) -> u64 {
        match self { Plan::Flat(n) => x.map_or(0, |x| n * x as u64 + cfg!(fix) as u64), Plan::Free => 7 }
    }
}
#[inline(never)]
fn answer(pricing: &dyn Pricing) -> u64 { pricing.price(Some(1 + cfg!(fix) as u8)) }
fn main() { for plan in [Plan::Flat(1), Plan::Free] { std::hint::black_box(answer(std::hint::black_box(&plan))); } }
"#;

/// `hotfix check` with 1 GiB of address space, killed if it hangs.
fn confined_check(old: &Path, patch: &Path) -> common::Outcome {
    let script = format!("ulimit -v 1048576; exec timeout -s KILL {} \"$@\"", PATIENCE.as_secs() / 3);
    let mut command = Hotfix(Command::new("sh"));
    command.0.args(["-c", &script, "sh"]).env_remove("DEBUGINFOD_URLS");
    command.arg(hotfix_path()).arg("check").args([old, patch]).run()
}

/// The headers, and each section that has contents; DWARF's main ones several times.
fn regions(path: &Path) -> Vec<Range<usize>> {
    let binary = Binary::open(path).unwrap();
    let size = binary.data().len();
    let mut regions = vec![0..64, 64..64 + 56 * binary.segments().len(), size - 64 * binary.sections().len()..size];
    for section in binary.sections().iter().filter(|section| !binary.contents(section).is_empty()) {
        let weight = match section.name.as_str() {
            ".debug_info" => 6,
            ".debug_abbrev" | ".debug_line" | ".symtab" | ".eh_frame" | ".text" | ".rela.dyn" => 3,
            _ => 1,
        };
        regions.extend(std::iter::repeat_n(section.header.file_range().unwrap(), weight));
    }
    regions
}

fn damage(bytes: &mut [u8], rng: &mut Rng) {
    const EDGES: [u64; 8] = [0, 1, 0x7f, 0x80, 0xffff_fff0, 1 << 40, i64::MAX as u64, u64::MAX];
    let width = [1, 1, 2, 4, 8][rng.usize(..5)].min(bytes.len());
    let at = rng.usize(..=bytes.len() - width) & if rng.bool() { !(width - 1) } else { !0 };
    match rng.u8(..6) {
        0 => bytes[at] ^= 1 << rng.u8(..8),
        1 => bytes[at] = bytes[at].wrapping_add_signed(rng.i8(-8..8)),
        2 => rng.fill(&mut bytes[at..at + width]),
        // A value from nearby is often a valid reference to the wrong thing.
        3 => {
            let from = rng.usize(..=bytes.len() - width);
            bytes.copy_within(from..from + width, at);
        }
        _ => bytes[at..at + width].copy_from_slice(&EDGES[rng.usize(..EDGES.len())].to_le_bytes()[..width]),
    }
}

fn survives_mutation(source: &str, extension: &str, forms: &[Form]) {
    let setting = |name, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let fixture = Fixture::new(source, extension);
    let mut failures = Vec::new();
    let mut verdicts = 0;
    for round in 0..setting("ROUNDS", 60) {
        let rng = &mut Rng::with_seed(setting("SEED", 1) << 32 | round);
        let mut files = [fixture.old(), fixture.build(1, forms[rng.usize(..forms.len())])];
        let victim = &mut files[rng.usize(..2)];
        let (mut bytes, regions) = (fs::read(&victim).unwrap(), regions(victim));
        let region = &regions[rng.usize(..regions.len())];
        (0..1 << rng.u8(..6)).for_each(|_| damage(&mut bytes[region.clone()], rng));
        *victim = fixture.folder().join("damaged");
        fs::write(&victim, bytes).unwrap();
        let outcome = confined_check(&files[0], &files[1]);
        verdicts += u64::from(matches!(outcome.code, 0 | 3));
        if !matches!(outcome.code, 0 | 1 | 3) {
            let kept = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap().keep();
            files.iter().zip(["old", "patch"]).for_each(|(file, name)| _ = fs::copy(file, kept.join(name)).unwrap());
            failures.push(format!("{}: exit {}: {}", kept.display(), outcome.code, outcome.stderr));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(verdicts > setting("ROUNDS", 60) / 8, "most mutants are stopped at the door");
}

#[test]
fn mutated_c() {
    survives_mutation(C, "c", &[Form::Unit, Form::Rebuild, Form::Part]);
}

#[test]
#[ignore = "needs clang"]
fn mutated_c_from_clang() {
    survives_mutation(&format!("//: cc clang{C}"), "c", &[Form::Unit, Form::Rebuild]);
}

#[test]
fn mutated_c_in_other_forms() {
    for flags in ["-gdwarf-4 -fdebug-types-section", "-gsplit-dwarf", "-Wl,--compress-debug-sections=zstd"] {
        survives_mutation(&format!("//: flags -O2 {flags}{C}"), "c", &[Form::Unit]);
    }
}

#[test]
fn mutated_cpp() {
    survives_mutation(CPP, "cc", &[Form::Unit, Form::Rebuild]);
}

#[test]
fn mutated_rust() {
    survives_mutation(RUST, "rs", &[Form::Rebuild]);
}

#[test]
fn truncated_anywhere() {
    let fixture = Fixture::c(C);
    let (whole, cut) = (fs::read(fixture.patch(1)).unwrap(), fixture.folder().join("cut.so"));
    for length in (0..whole.len()).step_by(whole.len() / 16).chain([3, 63, whole.len() - 1]) {
        fs::write(&cut, &whole[..length]).unwrap();
        confined_check(&fixture.old(), &cut).exits(1).says("cut.so");
    }
}

/// A patch whose `.debug_info` is `contents`, marked as compressed in GNU's way.
fn with_compressed_info(fixture: &Fixture, claimed: u64, packed: &[u8]) -> PathBuf {
    fs::write(fixture.folder().join("info"), [&b"ZLIB"[..], &claimed.to_be_bytes(), packed].concat()).unwrap();
    let patch = fixture.patch(1).display().to_string();
    sh(fixture.folder(), &format!("objcopy -R .debug_info --add-section .ydebug_info=info {patch} bomb.so"));
    // objcopy would expand the section if it had its real name.
    let path = fixture.folder().join("bomb.so");
    let mut bytes = fs::read(&path).unwrap();
    let name = memchr::memmem::find(&bytes, b".ydebug").unwrap();
    bytes[name + 1] = b'z';
    fs::write(&path, bytes).unwrap();
    path
}

#[test]
fn compression_bombs() {
    let fixture = Fixture::c(C);
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(&vec![0; 80 << 20]).unwrap();
    let packed = encoder.finish().unwrap();
    for (claimed, complaint) in [(80 << 20, "the limit"), (u64::MAX, "the limit"), (100, "does not hold")] {
        confined_check(&fixture.old(), &with_compressed_info(&fixture, claimed, &packed)).exits(1).says(complaint);
    }
}

/// DWARF that no compiler would write.
struct Forgery(DwarfUnit);

impl Forgery {
    fn add(&mut self, parent: Option<UnitEntryId>, tag: gimli::DwTag, ty: Option<UnitEntryId>) -> UnitEntryId {
        let id = self.0.unit.add(parent.unwrap_or(self.0.unit.root()), tag);
        ty.into_iter().for_each(|ty| self.set(id, dw::DW_AT_type, AttributeValue::UnitRef(ty)));
        id
    }

    fn set(&mut self, id: UnitEntryId, name: gimli::DwAt, value: AttributeValue) {
        self.0.unit.get_mut(id).set(name, value);
    }

    /// Checks a pair of libraries in which `answer` takes the type that `make` returns.
    fn check(make: impl Fn(&mut Self, UnitEntryId) -> UnitEntryId) -> common::Outcome {
        let folder = tempfile::tempdir().unwrap();
        let [old, new] = [0, 1].map(|fix| {
            let source = format!("long answer(long x) {{ return x + 1 + {fix}; }}");
            sh(&folder, &format!("echo '{source}' >a.c; gcc -O2 -shared -fPIC a.c -o {fix}.so"));
            let symbol = sh(&folder, &format!("nm {fix}.so | grep answer"));
            let mut script = format!("objcopy {fix}.so");
            let sections = Self::describe(u64::from_str_radix(&symbol[..16], 16).unwrap(), &make);
            let write = |id: gimli::SectionId, data: &EndianVec<_>| {
                if !data.slice().is_empty() {
                    script += &format!(" --add-section {0}={0}", id.name());
                }
                fs::write(folder.path().join(id.name()), data.slice())
            };
            sections.for_each(write).unwrap();
            sh(&folder, &script);
            folder.path().join(format!("{fix}.so"))
        });
        confined_check(&old, &new)
    }

    fn describe(
        entry: u64,
        make: impl Fn(&mut Self, UnitEntryId) -> UnitEntryId,
    ) -> Sections<EndianVec<gimli::LittleEndian>> {
        let mut dwarf =
            Self(DwarfUnit::new(gimli::Encoding { format: gimli::Format::Dwarf32, version: 4, address_size: 8 }));
        let function = dwarf.add(None, dw::DW_TAG_subprogram, None);
        for (id, name) in [(dwarf.0.unit.root(), "a.c"), (function, "answer")] {
            dwarf.set(id, dw::DW_AT_name, AttributeValue::String(name.into()));
            dwarf.set(id, dw::DW_AT_low_pc, AttributeValue::Address(Address::Constant(entry)));
            dwarf.set(id, dw::DW_AT_high_pc, AttributeValue::Udata(5));
        }
        let ty = make(&mut dwarf, function);
        dwarf.add(Some(function), dw::DW_TAG_formal_parameter, Some(ty));
        let mut sections = Sections::new(EndianVec::new(gimli::LittleEndian));
        dwarf.0.write(&mut sections).unwrap();
        sections
    }
}

#[test]
fn types_that_are_themselves() {
    for tag in [dw::DW_TAG_typedef, dw::DW_TAG_pointer_type, dw::DW_TAG_array_type, dw::DW_TAG_structure_type] {
        let outcome = Forgery::check(|dwarf, _| {
            let ty = dwarf.add(None, tag, None);
            let holder =
                if tag == dw::DW_TAG_structure_type { dwarf.add(Some(ty), dw::DW_TAG_member, None) } else { ty };
            dwarf.set(holder, dw::DW_AT_type, AttributeValue::UnitRef(ty));
            ty
        });
        outcome.exits(1).says("cycle");
    }
}

#[test]
fn a_function_that_is_its_own_origin() {
    let outcome = Forgery::check(|dwarf, function| {
        dwarf.set(function, dw::DW_AT_abstract_origin, AttributeValue::UnitRef(function));
        dwarf.add(None, dw::DW_TAG_base_type, None)
    });
    outcome.exits(1).says("cycle");
}

#[test]
fn types_that_double_at_every_level() {
    let kinds = [(dw::DW_TAG_union_type, dw::DW_TAG_member), (dw::DW_TAG_subroutine_type, dw::DW_TAG_formal_parameter)];
    for (is_named, (outer, inner)) in [(true, kinds[0]), (false, kinds[0]), (true, kinds[1])] {
        let outcome = Forgery::check(|dwarf, _| {
            (0..100).fold(dwarf.add(None, dw::DW_TAG_base_type, None), |below, _| {
                let ty = dwarf.add(None, outer, None);
                dwarf.set(ty, dw::DW_AT_byte_size, AttributeValue::Udata(8));
                for name in ["a", "b"] {
                    let part = dwarf.add(Some(ty), inner, Some(below));
                    dwarf.set(part, dw::DW_AT_name, AttributeValue::String(if is_named { name } else { "" }.into()));
                }
                ty
            })
        });
        if is_named {
            outcome.ok()
        } else {
            outcome.exits(1).says("fields")
        };
    }
}

#[test]
fn a_long_chain_of_types_is_no_deep_one() {
    let outcome = Forgery::check(|dwarf, _| {
        (0..20_000).fold(dwarf.add(None, dw::DW_TAG_base_type, None), |next, _| {
            let ty = dwarf.add(None, dw::DW_TAG_structure_type, None);
            dwarf.add(Some(ty), dw::DW_TAG_member, Some(next));
            dwarf.add(None, dw::DW_TAG_pointer_type, Some(ty))
        })
    });
    outcome.ok();
}
