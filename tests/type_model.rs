//! What the library makes of real compilers' DWARF: calling conventions, digests, strides and lookups.

mod common;

use common::{Fixture, Form};
use hotfix::dwarf::{DebugFiles, DebugInfo, Entity, Search};
use hotfix::elf::Binary;
use hotfix::types::{self, Returns};

fn read(fixture: &Fixture, fix: u32) -> DebugInfo {
    let binary = Binary::open(&fixture.build(fix, Form::Unit)).unwrap();
    DebugInfo::new(&DebugFiles::find(&binary, &Search::default()).unwrap()).unwrap().unwrap()
}

fn function(info: &DebugInfo, name: &str) -> Entity {
    info.functions_named(name).unwrap().remove(0)
}

fn variable(info: &DebugInfo, name: &str) -> Entity {
    info.variables_named(name).unwrap().remove(0).0
}

/// A function, the bytes that it takes on the stack, their alignment, and where its result is.
const CONVENTIONS: [(&str, u64, u64, &str); 14] = [
    ("void f(long, long, long, long, long, long, char)", 8, 16, ""),
    ("__int128 f(long, long, long, long, long, Pair, long)", 16, 16, "rax rdx"),
    ("Mixed f(Mixed)", 0, 16, "rax xmm0"),
    ("Floats f(Floats)", 0, 16, "xmm0 xmm1"),
    ("_Complex float f()", 0, 16, "xmm0"),
    ("Vector f(Vector)", 0, 16, "xmm0"),
    ("Large f(long, long, long, long, long, long)", 8, 16, "rax"),
    ("long double f(Large, long double)", 48, 16, "st0"),
    ("void f(Large, Wide)", 64, 32, ""),
    ("Packed f(Packed)", 8, 16, "rax"),
    ("Either f(Either)", 0, 16, "rax"),
    ("Owner f(Owner, Holder, long, long, long, long)", 8, 16, "rax"),
    ("Defaulted f(Defaulted)", 0, 16, "xmm0"),
    ("void f(double, double, double, double, double, double, double, Floats, double)", 16, 16, ""),
];

const TYPES: &str = "
struct Pair { long a, b; };
struct Mixed { double a; int b; float c; };
struct Floats { float a[3]; };
struct Large { long a[3]; };
struct alignas(32) Wide { long a; };
struct __attribute__((packed)) Packed { char a; int b; };
union Either { double a; long b; };
struct Owner { ~Owner() {} double a; };
struct Holder { Owner owners[3]; };
struct Defaulted { Defaulted() {} Defaulted(const Defaulted &) = default; ~Defaulted() = default; double a; };
typedef float Vector __attribute__((vector_size(16)));
Owner owner; Holder holder; Defaulted defaulted;
";

fn conventions_follow_the_psabi(compiler: &str) {
    let define = |(index, (declaration, ..)): (usize, &(&str, _, _, _))| {
        format!("{} {{ throw {index}; }}\n", declaration.replace(" f(", &format!(" f{index}(")))
    };
    let functions: String = CONVENTIONS.iter().enumerate().map(define).collect();
    let info = read(&Fixture::new(&format!("//: cc {compiler}\n{TYPES}{functions}"), "cc"), 0);
    for (index, (declaration, bytes, alignment, registers)) in CONVENTIONS.into_iter().enumerate() {
        let found = types::convention(&info, &function(&info, &format!("f{index}"))).unwrap().unwrap();
        let [rax, rdx, xmm0, xmm1, st0] = ["rax", "rdx", "xmm0", "xmm1", "st0"].map(|name| registers.contains(name));
        let wanted = (bytes, alignment, Returns { rax, rdx, xmm0, xmm1, st0 });
        assert_eq!((found.stack_bytes, found.stack_alignment, found.returns_in), wanted, "{declaration}");
    }
}

#[test]
fn conventions_under_gcc() {
    conventions_follow_the_psabi("g++");
}

#[test]
#[ignore = "needs clang"]
fn conventions_under_clang() {
    conventions_follow_the_psabi("clang++");
}

const VARIABLES: &str = "
#if FIX == 1
struct earlier { char shifts_every_offset_in_the_dwarf; } earlier;
#endif
struct node { struct node *next; struct { int key[2 + (FIX == 2)]; } *entry; } list;
long rows[4][3];
struct { char kind; short items[5]; } ends_in_array;
__thread long seen;
static const int limit = 7;
static inline __attribute__((always_inline)) long twice(long x) { return seen += 2 * x; }
long answer(long x) { return twice(x) + limit; }
";

#[test]
fn a_digest_follows_the_layout_alone() {
    let fixture = Fixture::c(VARIABLES);
    let [first, same, other] = [0, 1, 2].map(|fix| {
        let info = read(&fixture, fix);
        types::layout_digest(&info, &variable(&info, "list")).unwrap()
    });
    assert_eq!(first, same);
    assert_ne!(first, other);
}

#[test]
fn strides() {
    let info = read(&Fixture::c(VARIABLES), 0);
    let strides =
        ["rows", "ends_in_array", "list"].map(|name| types::array_stride(&info, &variable(&info, name)).unwrap());
    assert_eq!(strides, [Some(24), Some(2), None]);
}

#[test]
fn functions_and_variables_by_name_and_by_address() {
    for flags in ["-O2", "-O2 -gdwarf-4", "-O2 -flto"] {
        let info = read(&Fixture::c(&format!("//: flags {flags}\n{VARIABLES}")), 0);
        let (answer, twice) = (function(&info, "answer"), function(&info, "twice"));
        let entry = answer.entry.unwrap();
        assert_eq!(info.function_at(entry.offset(1)).unwrap().as_ref(), Some(&answer));
        assert_eq!((answer.unit_file.as_str(), answer.external, twice.external), ("case.c", true, false));
        assert_eq!(info.inlining(&twice).unwrap().callers, [entry]);
        assert_eq!(info.inlined_in(entry).unwrap()[0].origin, twice.origin);
        for name in ["rows", "seen"] {
            let (entity, storage) = info.variables_named(name).unwrap().remove(0);
            assert_eq!(info.variable_at(storage, None).unwrap(), Some(entity));
        }
        let source = info.node(answer.die).unwrap().source_unit().unwrap();
        let folded = info.folded_variables(source).unwrap();
        assert_eq!(folded.iter().map(|entity| &entity.name).collect::<Vec<_>>(), ["limit"], "{flags}");
    }
}
