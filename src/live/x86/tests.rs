use super::{Function, Memory, Reach, Site, Stubs, Survey, decode};
use anyhow::{Context, Result};
use hotfix_injector::Address;
use iced_x86::code_asm::*;
use iced_x86::{Code, Mnemonic};
use std::ops::Range;

const ENTRY: Address = Address(0x5555_0000_1000);
const ELSEWHERE: Address = Address(0x5555_0000_9000);
const STUBS: Address = Address(0x5554_ffff_0000);

fn assemble(at: Address, write: impl FnOnce(&mut CodeAssembler) -> Result<(), IcedError>) -> Vec<u8> {
    let mut code = CodeAssembler::new(64).unwrap();
    write(&mut code).unwrap();
    code.assemble(at.0).unwrap()
}

/// A function that is followed by `padding` bytes of filler, and then by another.
fn function(at: Address, padding: usize, write: impl FnOnce(&mut CodeAssembler) -> Result<(), IcedError>) -> Function {
    let body = assemble(at, write);
    let landings = decode(&body, at).filter_map(|it| super::jump_target(&it)).collect();
    let (len, filler) = (body.len(), assemble(at, |code| (0..padding).try_for_each(|_| code.int3())));
    let next = assemble(at, |code| code.mov(rax, 1_u64 << 60));
    Function::new(at, [body, filler.clone(), next].concat(), len, false, landings, &[(at + len as u64, filler)])
}

fn best(function: &Function) -> Site {
    function.sites(|_| true).remove(0)
}

fn mnemonics(stubs: &Stubs, range: Range<Address>) -> Vec<Mnemonic> {
    let bytes = &stubs.bytes[(range.start - STUBS) as usize..(range.end - STUBS) as usize];
    decode(bytes, range.start).map(|instruction| instruction.mnemonic()).collect()
}

#[test]
fn a_long_first_instruction_is_the_site_unless_it_crosses_a_cache_line() {
    let body = |code: &mut CodeAssembler| code.mov(edi, 7).and_then(|()| code.ret());
    let site = best(&function(ENTRY, 0, body));
    assert_eq!((site.at, &site.reach, site.needs_no_undo()), (ENTRY, &Reach::Near, true));
    assert!(matches!(best(&function(ENTRY + 61, 16, body)).reach, Reach::Padding(_)));
}

#[test]
fn a_lone_return_borrows_the_padding_after_it() {
    assert_eq!(best(&function(ENTRY, 4, |code| code.ret())).reach, Reach::Near);
    assert!(matches!(best(&function(ENTRY, 3, |code| code.ret())).reach, Reach::Pun { len: 1, .. }));
}

#[test]
fn a_prologue_is_undone_and_run_again() {
    let function = function(ENTRY, 0, |code| {
        code.push(rbx)?;
        code.mov(rbx, rdi)?;
        code.sub(rsp, 16)?;
        code.call(ELSEWHERE.0)?;
        code.ud2()
    });
    let site = best(&function);
    let stubs = Stubs::new(&function, &site, STUBS, Address(1), Address(2)).unwrap();
    assert_eq!((site.at, &site.reach), (ENTRY + 8, &Reach::Near));
    assert_eq!(mnemonics(&stubs, stubs.undo..stubs.steer), [Mnemonic::Mov, Mnemonic::Lea]);
    let end = STUBS + stubs.bytes.len() as u64;
    use Mnemonic::{Jmp, Mov, Push, Sub};
    assert_eq!(mnemonics(&stubs, stubs.trampoline..end - 8), [Push, Mov, Sub, Push, Jmp]);
    assert_eq!(stubs.bytes.last_chunk(), Some(&(ENTRY + 13).0.to_le_bytes()), "the call returns to the original");
}

#[test]
fn no_site_comes_after_what_cannot_be_undone() {
    type Emit = fn(&mut CodeAssembler) -> Result<(), IcedError>;
    let firsts: [Emit; 5] = [
        |code| code.mov(rax, ptr(rdi)),
        |code| code.xor(esi, esi),
        |code| code.mov(ptr(rsp + 8), edi),
        |code| code.movzx(eax, al),
        |code| code.mov(rbx, rdi),
    ];
    for first in firsts {
        let function = function(ENTRY, 0, |code| first(code).and_then(|()| code.jmp(ELSEWHERE.0)));
        assert!(function.sites(|_| true).iter().all(|site| site.at == ENTRY));
    }
}

#[test]
fn a_punned_jump_reaches_both_ends_of_its_window() {
    let body = assemble(ENTRY, |code| code.mov(rsi, ptr(rsi)).and_then(|()| code.mov(rdi, ptr(rdi))));
    let function = function(ENTRY, 0, |code| code.db(&body).and_then(|()| code.ret()));
    let mut puns = 0;
    for site in function.sites(|_| true) {
        let Reach::Pun { window, .. } = &site.reach else { continue };
        for island in [window.start, window.end - 1] {
            let written = site.jump_to(island).unwrap();
            let jump = decode(&[&written, &body[written.len()..], &[0xc3]].concat(), ENTRY).next().unwrap();
            assert_eq!((jump.code(), jump.near_branch_target()), (Code::Jmp_rel32_64, island.0));
            assert_eq!(site.claim(), ENTRY..Address(jump.next_ip()));
        }
        puns += 1;
    }
    assert_eq!(puns, 3);
}

#[test]
fn a_jump_covers_a_landing_only_if_the_whole_function_can_move() {
    let overwrites = |calls: bool| {
        let function = function(ENTRY, 0, |code| {
            let mut again = code.create_label();
            code.xor(ecx, ecx)?;
            code.set_label(&mut again)?;
            code.dec(rdi)?;
            code.jnz(again)?;
            if calls {
                code.call(ELSEWHERE.0)?
            }
            code.ret()
        });
        let sites = function.sites(|_| true).into_iter().filter(|site| site.reach == Reach::Overwrite);
        sites.map(|site| site.copies_all).collect::<Vec<_>>()
    };
    assert_eq!((overwrites(false), overwrites(true)), (vec![true], vec![]));
}

/// Pieces of read-only memory.
struct Pieces(Vec<(Address, Vec<u8>)>);

impl Memory for Pieces {
    fn pristine(&self, range: Range<Address>) -> Result<Vec<u8>> {
        let mut bytes = self.0.iter().find(|(at, _)| *at == range.start).context("unmapped")?.1.clone();
        bytes.resize((range.end - range.start) as usize, 0);
        Ok(bytes)
    }

    fn is_writable(&self, _: Address) -> bool {
        false
    }

    fn patch_function(&self, _: Address) -> Option<Range<Address>> {
        None
    }
}

fn survey(others: &[(Address, Vec<u8>)], write: impl FnOnce(&mut CodeAssembler) -> Result<(), IcedError>) -> Survey {
    let body = assemble(ENTRY, write);
    let span = ENTRY..ENTRY + body.len() as u64;
    Survey::new(vec![span], &Pieces([&[(ENTRY, body)], others].concat())).unwrap()
}

#[test]
fn a_switch_is_no_tail_call_and_a_jump_through_a_pointer_is() {
    let switch = survey(&[], |code| {
        code.movsxd(rax, dword_ptr(rdx + rdi * 4))?;
        code.add(rax, rdx)?;
        code.jmp(rax)
    });
    assert!(!switch.jumps_anywhere);
    assert!(survey(&[], |code| code.mov(rax, ptr(rdi)).and_then(|()| code.jmp(rax))).jumps_anywhere);
    assert!(survey(&[], |code| code.jmp(qword_ptr(rdi + 8))).jumps_anywhere);
}

#[test]
fn a_tail_call_is_followed_through_the_plt() {
    let (slot, callee) = (ELSEWHERE + 6, Address(0x7f00_0000_0000));
    let plt = assemble(ELSEWHERE, |code| {
        let mut slot = code.create_label();
        code.jmp(qword_ptr(slot))?;
        code.set_label(&mut slot)?;
        code.dq(&[callee.0])
    });
    let found = survey(&[(ELSEWHERE, plt), (slot, callee.0.to_le_bytes().into())], |code| code.jmp(ELSEWHERE.0));
    assert_eq!((found.targets, &found.spans[1]), (vec![ELSEWHERE, callee], &(ELSEWHERE..slot)));
}
