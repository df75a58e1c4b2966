//! Where, and how, a jump can be put into a function.

use super::prefix::Prefix;
use super::{JUMP, SHORT_JUMP, decode, encode_jump, in_one_line, jump, jump_target, range_of};
use anyhow::Result;
use hotfix_injector::Address;
use iced_x86::{Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, Register};
use std::collections::HashSet;
use std::ops::Range;

/// How many instructions may run, and be undone, before the site.
const LONGEST_PREFIX: usize = 16;
/// `cs`, which changes nothing about a jump but its length.
const IDLE_PREFIX: u8 = 0x2e;

/// A function as its module has it.
pub struct Function {
    pub(super) entry: Address,
    /// The body, and the few bytes after it.
    bytes: Vec<u8>,
    pub(super) instructions: Vec<Instruction>,
    /// Sorted. The entry is not among them: to branch there is to call the function again.
    landings: Vec<Address>,
    /// Bytes that no code runs, inside the body or near it.
    dead: Vec<Range<Address>>,
    /// Whether a copy of the body would never lead back to the body.
    is_closed: bool,
}

/// One way to redirect a function.
#[derive(Clone, Debug)]
pub struct Site {
    pub at: Address,
    pub reach: Reach,
    /// Whether old calls run a copy of the whole body, rather than of its first instructions.
    pub copies_all: bool,
    pub(super) prefix: Prefix,
    /// The indices of the instructions that make way.
    pub(super) displaced: Range<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reach {
    /// One instruction becomes a jump.
    Near,
    /// One instruction becomes a short jump, to a jump in the dead bytes at this address.
    Padding(Address),
    /// One instruction of `len` bytes becomes the start of a jump, whose distance ends in the bytes that follow.
    /// So it can reach only `window`, where another jump must be put.
    Pun { len: u64, prefixes: u64, window: Range<Address> },
    /// A jump covers several instructions, or crosses a cache line: all threads must stop for it.
    Overwrite,
}

impl Function {
    /// `bytes` start at the entry and go on for a few bytes after the `len` of the body, if there are any.
    /// `padding` is what lies between the functions nearby, with its bytes.
    pub fn new(
        entry: Address,
        bytes: Vec<u8>,
        len: usize,
        has_parts: bool,
        mut landings: Vec<Address>,
        padding: &[(Address, Vec<u8>)],
    ) -> Self {
        let instructions: Vec<_> = decode(&bytes[..len], entry).collect();
        let own_targets: HashSet<_> = instructions.iter().filter_map(jump_target).collect();
        landings.retain(|&landing| landing != entry);
        landings.sort_unstable();
        let is_closed = !has_parts
            && landings.iter().all(|landing| own_targets.contains(landing))
            && instructions.last().is_some_and(ends_flow)
            && instructions.iter().all(|instruction| match instruction.flow_control() {
                FlowControl::IndirectBranch => instruction.is_ip_rel_memory_operand(),
                FlowControl::Call | FlowControl::IndirectCall => false,
                _ => can_move(instruction),
            });
        // The digest does not cover padding, and other tools put their jumps there too.
        let untouched = padding.iter().filter(|(at, bytes)| {
            bytes.iter().all(|&byte| byte == 0) || decode(bytes, *at).all(|instruction| is_filler(&instruction))
        });
        let mut dead: Vec<_> = untouched.map(|(at, bytes)| *at..*at + bytes.len() as u64).collect();
        dead.extend(filler_inside(&instructions, &landings));
        Self { entry, bytes, instructions, landings, dead, is_closed }
    }

    /// Every way to redirect the function that needs only bytes for which `is_free` holds, best first.
    pub fn sites(&self, is_free: impl Fn(Range<Address>) -> bool) -> Vec<Site> {
        let loops = self.instructions.iter().any(|instruction| jump_target(instruction) == Some(self.entry));
        let mut factory = InstructionInfoFactory::new();
        let mut prefix = Prefix::default();
        let mut sites = Vec::new();
        for (index, instruction) in self.instructions.iter().enumerate().take(LONGEST_PREFIX) {
            let at = Address(instruction.ip());
            if self.has_landing(self.entry..at + 1) {
                break;
            }
            // A loop that came back through the gate would look like one endless chain of tail calls.
            let copies_all = loops && self.is_closed;
            let site = |reach| Site { at, reach, copies_all, prefix: prefix.clone(), displaced: index..index + 1 };
            if can_move(instruction) {
                sites.extend(self.reaches(instruction, &is_free).into_iter().map(site));
                sites.extend(self.overwrite(site(Reach::Overwrite)));
            }
            let Some(longer) = prefix.then(instruction, &mut factory) else { break };
            prefix = longer;
        }
        sites.retain(|site| is_free(site.claim()));
        sites.sort_by_key(|site| self.cost(site));
        sites
    }

    /// The ways to replace this one instruction with one store.
    fn reaches(&self, instruction: &Instruction, is_free: impl Fn(Range<Address>) -> bool) -> Vec<Reach> {
        let (at, len) = (Address(instruction.ip()), instruction.len() as u64);
        let room = self.room_end(instruction) - at;
        let mut reaches = Vec::new();
        if room >= JUMP && in_one_line(at, JUMP) {
            return vec![Reach::Near];
        }
        if room >= SHORT_JUMP && in_one_line(at, SHORT_JUMP) {
            let origin = at + SHORT_JUMP;
            // From the end, since a tiny function's jump may need the start.
            let places = self.dead.iter().flat_map(|dead| {
                ((dead.start.0).max((origin - 128).0)..=(dead.end - JUMP).0.min((origin + 127).0)).rev().map(Address)
            });
            let is_apart = |pad: Address| pad >= origin || pad + JUMP <= at;
            let mut places = places.filter(|&pad| is_apart(pad) && in_one_line(pad, JUMP) && is_free(pad..pad + JUMP));
            reaches.extend(places.next().map(Reach::Padding));
        }
        // A long instruction that crosses a cache line can still have its start replaced.
        let len = (1..=len.min(JUMP - 1)).rev().find(|&len| in_one_line(at, len)).unwrap_or(1);
        reaches.extend((0..len).filter_map(|prefixes| self.pun(at, len, prefixes)));
        reaches
    }

    fn pun(&self, at: Address, len: u64, prefixes: u64) -> Option<Reach> {
        let (offset, end) = ((at - self.entry) as usize, (prefixes + JUMP) as usize);
        let fixed = self.bytes.get(offset + len as usize..offset + end)?;
        let mut distance = [0; 4];
        let free = distance.len() - fixed.len();
        distance[free..].copy_from_slice(fixed);
        let start = (at + end as u64).0.checked_add_signed(i32::from_le_bytes(distance).into())?;
        Some(Reach::Pun { len, prefixes, window: Address(start)..Address(start + (1 << (8 * free))) })
    }

    /// Widens `site` to all the instructions that a jump there would cover.
    fn overwrite(&self, mut site: Site) -> Option<Site> {
        let end = site.at + JUMP;
        let mut following = self.instructions[site.displaced.start..].iter();
        site.displaced.end = site.displaced.start + 1 + following.position(|last| self.room_end(last) >= end)?;
        let (last, others) = self.instructions[site.displaced.clone()].split_last()?;
        // A call would return into the middle of the jump.
        let movable = can_move(last) && others.iter().all(|other| can_move(other) && !is_call(other));
        site.copies_all |= self.has_landing(site.at..end);
        (movable && (self.is_closed || !site.copies_all)).then_some(site)
    }

    /// Where the bytes end that can be written without touching another instruction that runs.
    fn room_end(&self, instruction: &Instruction) -> Address {
        let end = Address(instruction.next_ip());
        self.dead.iter().find(|dead| dead.start == end && ends_flow(instruction)).map_or(end, |dead| dead.end)
    }

    fn has_landing(&self, range: Range<Address>) -> bool {
        let first = self.landings.partition_point(|&landing| landing < range.start);
        self.landings.get(first).is_some_and(|&landing| landing < range.end)
    }

    /// Roughly, the time that a redirected call loses; but a stop of all threads outweighs that.
    fn cost(&self, site: &Site) -> usize {
        let leans_on_neighbour = site.claim().end > self.instructions.last().map_or(self.entry, |l| range_of(l).end);
        let reach = match site.reach {
            Reach::Near if site.prefix.is_empty() => 0,
            Reach::Near => 2,
            Reach::Padding(_) if site.prefix.is_empty() => 4,
            Reach::Padding(_) => 6,
            // The neighbour would lose its best site, and perhaps its only one.
            Reach::Pun { .. } if leans_on_neighbour => 300,
            // It takes a page, and the wider the window the likelier it is that the page can be shared.
            Reach::Pun { len, prefixes, .. } => 100 - 8 * (len - prefixes) as usize,
            Reach::Overwrite => 200 + 50 * usize::from(site.copies_all),
        };
        reach + site.displaced.start + 2 * usize::from(is_call(&self.instructions[site.displaced.start]))
    }
}

impl Site {
    /// The bytes that are written.
    pub fn written(&self) -> Range<Address> {
        match self.reach {
            Reach::Near | Reach::Overwrite => self.at..self.at + JUMP,
            Reach::Padding(_) => self.at..self.at + SHORT_JUMP,
            Reach::Pun { len, .. } => self.at..self.at + len,
        }
    }

    /// The bytes that make up the jump, and so must not be written for any other function.
    pub fn claim(&self) -> Range<Address> {
        match self.reach {
            Reach::Pun { prefixes, .. } => self.at..self.at + prefixes + JUMP,
            _ => self.written(),
        }
    }

    /// What to write so that it leads to `next`: the padding, a place in the window, or anywhere.
    pub fn jump_to(&self, next: Address) -> Result<Vec<u8>> {
        match self.reach {
            Reach::Near | Reach::Overwrite => jump(self.at, next),
            Reach::Padding(_) => encode_jump(Code::Jmp_rel8_64, self.at, next),
            Reach::Pun { len, prefixes, .. } => {
                let whole = [vec![IDLE_PREFIX; prefixes as usize], jump(self.at + prefixes, next)?].concat();
                Ok(whole[..len as usize].to_vec())
            }
        }
    }

    /// Whether the state at the site is that of the entry, so that a jump there can lead straight to a function.
    pub fn needs_no_undo(&self) -> bool {
        self.prefix.is_empty()
    }
}

/// The alignment that compilers put before branch targets, where the code above cannot fall into it.
fn filler_inside(instructions: &[Instruction], landings: &[Address]) -> Vec<Range<Address>> {
    let is_dead = |it: &&Instruction| is_filler(it) && landings.binary_search(&Address(it.ip())).is_err();
    // Nothing further on is within a short jump of any site.
    let ends = instructions.iter().enumerate().take(256).filter(|(_, instruction)| ends_flow(instruction));
    let runs = ends.filter_map(|(index, end)| {
        let last = instructions[index + 1..].iter().take_while(is_dead).last()?;
        Some(range_of(end).end..range_of(last).end)
    });
    runs.collect()
}

fn is_filler(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}

pub(super) fn ends_flow(instruction: &Instruction) -> bool {
    use FlowControl::{IndirectBranch, Return, UnconditionalBranch};
    matches!(instruction.flow_control(), Return | UnconditionalBranch | IndirectBranch)
        || instruction.mnemonic() == Mnemonic::Ud2
}

pub(super) fn is_call(instruction: &Instruction) -> bool {
    instruction.is_call_near() || instruction.is_call_near_indirect()
}

/// Whether the instruction does the same elsewhere, and a thread whose pc is at it has done none of it.
fn can_move(instruction: &Instruction) -> bool {
    match instruction.flow_control() {
        // The kernel restarts a system call by moving the pc back to it.
        FlowControl::Call | FlowControl::IndirectCall => {
            is_call(instruction) && ![instruction.memory_base(), instruction.op0_register()].contains(&Register::RSP)
        }
        FlowControl::Interrupt | FlowControl::XbeginXabortXend => false,
        _ => !instruction.is_invalid() && !instruction.is_string_instruction() && !instruction.is_vsib(),
    }
}
