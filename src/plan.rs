//! The plan: all that the analysis decided, in a form that fits any process of one build.
//!
//! Addresses are file addresses: of the *module* (the code being fixed), or of the *image* (the
//! parts of the patch that get mapped). Each field says which.

use crate::address::{FileAddress, Span};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// A SHA-256 sum.
pub type Digest = [u8; 32];

/// The digest of `parts`, one after the other.
pub fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Digest {
    let sum = parts.into_iter().fold(Sha256::new(), Sha256::chain_update);
    sum.finalize().into()
}

/// The start of a digest, where many are kept and none has to withstand forgery.
pub fn fingerprint(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(digest([bytes]).as_chunks().0[0])
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The GNU build-id of the module that the plan was checked against; empty if it has none.
    pub build_id: Vec<u8>,
    pub replacements: Vec<Replacement>,
    /// Entries (module, sorted) of functions that the patch holds just as the module has them.
    /// Where an earlier patch has replaced one, this patch owns it too, and restores the original.
    pub unchanged: Vec<FileAddress>,
    pub image: Image,
}

impl Plan {
    /// Equal for plans that would do the same thing.
    pub fn digest(&self) -> Digest {
        let bytes = postcard::to_stdvec(self).expect("a plan has no unsized sequence");
        digest([bytes.as_slice()])
    }
}

/// One function of the module, and its new body.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replacement {
    pub original: Original,
    /// Where calls go instead (image): the new body, or a thunk in front of it.
    pub entry: FileAddress,
    pub reason: Reason,
    /// Entries (module) of functions that the new body may have built in, or whose use of registers
    /// it relies on. A later patch that replaces one of them must own this function too.
    pub assumes: Vec<FileAddress>,
}

/// Why a function is replaced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Code,
    ExceptionTable,
    /// It uses a constant that changed; the text describes the constant.
    Constant(String),
    /// It calls the named clone or folded twin, which changed and is no entry point.
    Callee(String),
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Code => write!(f, "its code changed"),
            Self::ExceptionTable => write!(f, "its exception table changed"),
            Self::Constant(constant) => write!(f, "it uses {constant}, which changed"),
            Self::Callee(callee) => write!(f, "it calls `{callee}`, which changed and is no entry point"),
        }
    }
}

/// A function as the module has it: all that is needed to redirect it. Addresses are the module's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Original {
    /// As the source spells it.
    pub name: String,
    /// The code that starts at the entry.
    pub body: Span,
    /// Other code in which a call of this function can be: cold parts, and clones that it jumps to.
    pub parts: Vec<Span>,
    /// The digest of the bytes of `body` and then `parts`, as in the file.
    pub digest: Digest,
    /// Every address in `body` that is reached other than by falling through or by calling the
    /// function: by a branch (even to the entry), a jump table, an exception table or a symbol.
    pub landings: Vec<FileAddress>,
    /// Filler between functions that no code runs, within a short jump or so of the entry.
    pub padding: Vec<Span>,
}

/// The parts of a patch that get mapped. They keep the distances that they had in the patch file,
/// so the image is sparse. One bias moves all of it to within 2 GiB of the module.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// Page-aligned, sorted and disjoint. Memory that no chunk covers is zero.
    pub segments: Vec<Segment>,
    pub chunks: Vec<Chunk>,
    /// Applied after the chunks.
    pub fixups: Vec<Fixup>,
    pub imports: Vec<Import>,
    /// The patch's `DT_NEEDED` names that the module lacks. Load them if an import is not found.
    pub libraries: Vec<String>,
    /// Absolute folders in which `libraries` are sought first: the patch's `DT_RUNPATH`.
    pub search_path: Vec<String>,
    /// Libraries for the system's loader, dependencies first. Imports are sought in them before all else.
    pub unpacked: Vec<Unpacked>,
    /// The unwinder that is linked into the module, which a stripped copy would not reveal.
    pub unwinder: Option<Unwinder>,
    pub variables: Vec<Variable>,
    /// All code in the image, sorted by address.
    pub functions: Vec<Function>,
    /// A complete `.eh_frame` for `functions`, with its terminator; empty if there is none.
    pub eh_frame: Span,
    /// The same for each bundled library.
    pub bundled_eh_frames: Vec<Span>,
    /// `void f(void)` to run once, in order, before the switch: constructors of new variables.
    pub constructors: Vec<FileAddress>,
    /// The same for bundled libraries, whose variables no later version takes over. They run first.
    pub bundled_constructors: Vec<FileAddress>,
    /// Names that later patches may use, each with its place in the image.
    pub exports: Vec<(String, FileAddress)>,
    /// `int hotfix_on_attach(const char *arg)`.
    pub on_attach: Option<FileAddress>,
    /// `void hotfix_on_detach(void)`.
    pub on_detach: Option<FileAddress>,
    /// A fingerprint of both hooks, and of the patch's own code that they call.
    pub hooks: u64,
    pub premises: Vec<Premise>,
    /// Whether only premises about layouts bind it (`--keep-values`).
    pub keeps_values: bool,
    /// What the bias is a multiple of, if that is more than a page.
    pub alignment: u64,
}

/// Something that the patch adds and that outlives it in the process, so that its next version must leave it as it is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Premise {
    pub topic: Topic,
    pub name: String,
    pub identity: u64,
    pub digest: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Topic {
    /// A type that is used through a pointer, or an enumerator that a variable may hold.
    Layout,
    InitialValue,
    /// A function or constant that a stored pointer may lead to.
    Referent,
}

impl Premise {
    pub fn new(topic: Topic, name: String, key: &str, digest: u64) -> Self {
        Self { topic, name, identity: fingerprint(&[&[topic as u8], key.as_bytes()].concat()), digest }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    pub span: Span,
    pub access: Access,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Access {
    Read,
    ReadExecute,
    ReadWrite,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    pub start: FileAddress,
    pub bytes: Vec<u8>,
}

/// A field of the image that is known only in a process: it becomes `value + addend`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fixup {
    pub at: FileAddress,
    pub field: Field,
    pub value: Value,
    pub addend: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Field {
    Absolute64,
    /// Must fit in 31 bits. Only images of fixed-address executables have these.
    Absolute32,
    /// Less the address of the field itself; must fit in an `i32`.
    Relative32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Value {
    /// The run-time address of this place in the image.
    Image(FileAddress),
    /// The run-time address of this place in the module.
    Module(FileAddress),
    /// The 8 bytes that the process holds at this place in the module, such as a GOT slot.
    ModuleWord(FileAddress),
    /// The TLS module id that the process gave the module.
    ModuleTlsId,
    /// An index into [`Image::imports`].
    Import(u32),
    /// The run-time address of this entry of [`Image::variables`].
    Variable(u32),
}

/// A name that neither the module nor the patch has, to be found in the process's libraries.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Import {
    pub name: String,
    pub version: Option<String>,
    /// A weak import that is not found is zero.
    pub weak: bool,
    pub kind: ImportKind,
    /// The module's own ifunc resolver (module), in a static executable: call it, and look no further.
    pub resolver: Option<FileAddress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ImportKind {
    /// The symbol's address; for an ifunc, what its resolver returns.
    Address,
    /// As `R_X86_64_DTPMOD64`.
    TlsId,
    /// As `R_X86_64_DTPOFF64`.
    TlsOffset,
    /// As `R_X86_64_TPOFF64`.
    ThreadPointerOffset,
}

/// A variable that the patch adds. When a new version replaces the patch, a variable with the same
/// `identity` stays where it is and keeps its value; a different `layout` is then a refusal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variable {
    pub name: String,
    pub identity: Digest,
    /// Of a static in one of the module's own source files: a fingerprint of that file's name.
    pub file: Option<u64>,
    pub layout: Digest,
    /// Whether the image's constructors can reach it.
    pub is_constructed: bool,
    /// Its place in the image, if no earlier version has it.
    pub span: Span,
}

/// A library that travels inside the patch, and is written to a private folder to be loaded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unpacked {
    pub name: String,
    pub bytes: Vec<u8>,
}

/// How an unwinder is told of new code. Addresses are those of the file that holds the unwinder.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Unwinder {
    /// libgcc's `__register_frame_info`, which takes a whole table.
    Gcc(FileAddress),
    /// LLVM's `__register_frame`, which takes one record at a time.
    Llvm(FileAddress),
    /// The linker has dropped that function.
    Sealed,
}

/// A named piece of the image's code.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Function {
    pub name: String,
    pub span: Span,
}
