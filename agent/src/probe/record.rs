//! What happens to a call at its entry and at its return.

use super::board::{Board, LANES, LARGEST_TREE, Lane, OWNED_LANES, SESSIONS, Session, Site, Tree, Who, field};
use super::filter::{DURATION, Values};
use super::program::{Frame, KEPT, Probe, Step, role};
use super::{histogram, machine, ring, ticks};
use core::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

/// Gives the link that is to make the call, or zero if its return is of no interest.
///
/// # Safety
/// `frame` lies just below the caller's stack arguments.
pub unsafe extern "C" fn enter(frame: *mut Frame, board: &Board) -> u64 {
    // SAFETY: a stub has pushed the address of its site, which is never freed.
    let site = unsafe { &*((*frame).site as *const Site) };
    // SAFETY: the frame is this thread's own.
    unsafe { (*frame).general[7] = (*frame).slot() };
    let mut link = 0;
    for (slot, probe) in site.probes.iter().enumerate().take(board.slots_to_try()) {
        if let Some(index) = probe.load(Relaxed).checked_sub(1)
            && let Some(call) = Call::new(board, slot, frame)
        {
            link = call.enter(board, index as u8).unwrap_or(link);
        }
    }
    // SAFETY: routes are never freed either. A drain counts a thread in this code as being in the function.
    unsafe { (*frame).site = (*site.next).load(SeqCst) };
    link
}

/// # Safety
/// As for [`enter`].
pub unsafe extern "C" fn leave(frame: *mut Frame, board: &Board) {
    for call in (0..board.slots_to_try()).filter_map(|slot| Call::new(board, slot, frame)) {
        if let Some(record @ [key, ..]) = call.session.find(call.frame().key()) {
            call.leave(record);
            key.store(0, Relaxed);
        }
    }
}

impl Board {
    /// Slots are taken in order, and most processes only ever have one command at a time.
    #[inline(always)]
    fn slots_to_try(&self) -> usize {
        if self.sessions[1].is_null() { 1 } else { SESSIONS }
    }
}

/// One call, as one session sees it.
#[derive(Clone, Copy)]
struct Call<'a> {
    session: &'a Session,
    armed: &'a AtomicU8,
    frame: *const Frame,
    /// Known at the return.
    duration: u64,
    record: &'a [AtomicU64],
}

/// Where a thread counts and records.
struct Share<'a> {
    lane: &'a Lane,
    buffer: &'a [AtomicU64],
    is_own: bool,
}

impl Share<'_> {
    #[inline(always)]
    fn count(&self, counter: &AtomicU64) -> u64 {
        if self.is_own { machine::count_alone(counter) } else { counter.fetch_add(1, Relaxed) }
    }
}

impl<'a> Call<'a> {
    #[inline(always)]
    fn new(board: &'a Board, slot: usize, frame: *const Frame) -> Option<Self> {
        let armed = board.armed.0.get(slot).filter(|armed| armed.load(SeqCst) != 0)?;
        // SAFETY: hotfix wrote the address before it armed the session, and never unmaps one.
        let session = unsafe { &**board.sessions.get(slot)? };
        Some(Self { session, armed, frame, duration: 0, record: &[] })
    }

    #[inline(always)]
    fn enter(self, board: &Board, index: u8) -> Option<u64> {
        let probe = &self.session.probes[usize::from(index)];
        let mut who = Who { tid: self.tid(), probe: index, role: probe.role as u8, node: 0 };
        if who.role >= role::ROOT && self.is_in_tree(board, who.role) {
            who.role = role::BRANCH;
            let calls = self.tree().calls.load(Relaxed) + 1;
            self.tree().calls.store(calls, Relaxed);
            (calls <= LARGEST_TREE).then_some(())?;
        } else {
            (who.role != role::BRANCH).then_some(())?;
            who.node = probe.filter.at_entry(&self)?;
            (probe.filter.needs_return() || self.take_token()).then_some(())?;
        }
        self.begin(board, probe, who)
    }

    #[inline(always)]
    fn begin(self, board: &Board, probe: &Probe, who: Who) -> Option<u64> {
        let link = if who.role == role::ENTRY { Some(0) } else { board.link(self.frame().return_address) };
        let claimed = link.and_then(|_| self.session.claim(self.frame().key()));
        let (Some(link), Some((record @ [key, who_word, start, end, ..], was_left))) = (link, claimed) else {
            self.count(|lane| &lane.no_room);
            return None;
        };
        if was_left {
            self.abandon(probe, record);
        }
        who_word.store(who.pack(), Relaxed);
        end.store(0, Relaxed);
        self.copy(probe.steps.get(..probe.early as usize), record);
        if who.role == role::ROOT {
            let tree = self.tree();
            tree.slot.store(self.frame().slot(), Relaxed);
            tree.calls.store(0, Relaxed);
            tree.tid.store(who.tid.into(), Relaxed);
        }
        start.store(self.now(), Relaxed);
        if who.role == role::ENTRY {
            self.push(record);
            key.store(0, Relaxed);
            return None;
        }
        Some(link)
    }

    /// Reports the call whose record this still is: it cannot be in progress, since its stack has been reused.
    #[cold]
    fn abandon(self, probe: &Probe, record: &[AtomicU64]) {
        if probe.role == role::WATCH.into() && !probe.filter.needs_return() {
            self.push(record);
        } else {
            self.count(|lane| &lane.unwound);
        }
    }

    #[inline(always)]
    fn leave(mut self, record: &'a [AtomicU64]) -> Option<()> {
        let [_, who, start, end, ..] = record else { return None };
        let (now, who) = (ticks(), Who::unpack(who.load(Relaxed)));
        // Another processor's counter may be a little behind.
        self.duration = now.saturating_sub(start.load(Relaxed));
        self.record = record;
        end.store(now, Relaxed);
        let probe = &self.session.probes[usize::from(who.probe)];
        if who.role == role::ROOT {
            let tree = self.tree();
            if tree.tid.load(Relaxed) != who.tid.into() || tree.slot.load(Relaxed) != self.frame().slot() {
                self.count(|lane| &lane.no_room);
                return None;
            }
            record.get(field::VALUES)?.store(tree.calls.load(Relaxed), Relaxed);
            tree.tid.store(0, Relaxed);
        }
        if who.role != role::BRANCH && probe.filter.needs_return() {
            (probe.filter.at_return(who.node, &self) && self.take_token()).then_some(())?;
        }
        if who.role == role::MONITOR {
            let bin = usize::from(who.probe) * histogram::BINS + histogram::bin(self.duration);
            let share = self.share();
            if share.count(share.buffer.get(bin)?) == 0 {
                share.lane.head.store(1, Relaxed);
            }
        } else {
            self.copy(probe.steps.get(probe.early as usize..probe.count as usize), record);
            self.push(record);
        }
        Some(())
    }

    /// Whether the thread is within a traced call, which an exception or `longjmp` may have left.
    #[cold]
    #[inline(never)]
    fn is_in_tree(self, board: &Board, role: u8) -> bool {
        let tree = self.tree();
        if tree.tid.load(Relaxed) != self.tid().into() {
            return false;
        }
        let (slot, mut held) = (tree.slot.load(Relaxed), [0; 8]);
        let is_link = |address| board.link_at(address).is_some();
        let lasts = match slot.checked_sub(self.frame().slot()) {
            None => false,
            Some(0) => is_link(self.frame().return_address),
            // Only a new root is worth a system call: a stray branch is just not shown.
            Some(_) => role != role::ROOT || !self.read(slot, &mut held) || is_link(u64::from_le_bytes(held)),
        };
        if !lasts {
            tree.tid.store(0, Relaxed);
        }
        lasts
    }

    #[inline(always)]
    fn copy(self, steps: Option<&[Step]>, record: &[AtomicU64]) {
        for step in steps.unwrap_or_default() {
            let word =
                if step.length == 0 { self.frame_word(step.from) } else { self.follow(step, record).unwrap_or(0) };
            record.get(step.to as usize).inspect(|to| to.store(word, Relaxed));
        }
    }

    #[cold]
    #[inline(never)]
    fn follow(self, step: &Step, record: &[AtomicU64]) -> Option<u64> {
        let (first, length) = (step.to as usize + 1, step.length as usize);
        let to = record.get(first..first + length.div_ceil(8))?;
        // A pointer that was itself not read must not keep an earlier call's value.
        to.iter().for_each(|word| word.store(0, Relaxed));
        let address = machine::word_in(record, step.from as usize).filter(|&pointer| pointer != 0)?;
        // SAFETY: `to` has room, and only this thread uses the record.
        Some(unsafe { self.read_some(address.wrapping_add(step.offset.into()), to.as_ptr().cast_mut().cast(), length) })
    }

    /// # Safety
    /// `length` bytes at `to` may be written.
    unsafe fn read_some(self, address: u64, to: *mut u8, length: usize) -> u64 {
        self.now();
        if self.session.settings.may_read == 0 || !self.is_armed() {
            return 0;
        }
        // SAFETY: the caller vouches for `to`.
        unsafe { machine::read(self.tid(), address, to, length) }
    }

    #[inline(always)]
    fn take_token(self) -> bool {
        self.session.bucket.take() || {
            self.count(|lane| &lane.over_budget);
            false
        }
    }

    #[inline(always)]
    fn count(self, counter: impl Fn(&Lane) -> &AtomicU64) {
        let share = self.share();
        if share.count(counter(share.lane)).is_multiple_of(1024) {
            self.now();
        }
    }

    /// Whoever looks at the clock also makes a session whose reader has died fall silent.
    #[inline(always)]
    fn now(self) -> u64 {
        let now = ticks();
        if now > self.session.lease.load(Relaxed) {
            self.armed.store(0, Relaxed);
        }
        now
    }

    #[inline(always)]
    fn push(self, record: &[AtomicU64]) {
        // If the session has just fallen silent, the record's pointers were not followed.
        if self.is_armed() {
            let share = self.share();
            ring::put(&self.session.settings, share.count(&share.lane.head), share.buffer, record);
        }
    }

    #[inline(always)]
    fn is_armed(self) -> bool {
        self.armed.load(Relaxed) != 0
    }

    #[inline(always)]
    fn frame(self) -> &'a Frame {
        // SAFETY: the frame outlives the call of `enter` or `leave`, and is not written before that is done.
        unsafe { &*self.frame }
    }

    #[inline(always)]
    fn frame_word(self, place: u32) -> u64 {
        // SAFETY: hotfix names only saved registers, and stack arguments that the caller has pushed.
        unsafe { self.frame.cast::<u64>().add(place as usize).read() }
    }

    #[inline(always)]
    fn tid(self) -> u32 {
        machine::tid(self.session.settings.tid_offset)
    }

    #[inline(always)]
    fn share(self) -> Share<'a> {
        let (tid, Session { lanes, buffers, .. }) = (u64::from(self.tid()), self.session);
        let owner = &lanes[tid as usize % OWNED_LANES].owner;
        let is_own = match owner.load(Relaxed) {
            0 => owner.compare_exchange(0, tid, Relaxed, Relaxed).is_ok(),
            owner => owner == tid,
        };
        let index = (tid as usize % OWNED_LANES + if is_own { 0 } else { OWNED_LANES }) % LANES;
        Share { lane: &lanes[index], buffer: &buffers[index].0, is_own }
    }

    #[inline(always)]
    fn tree(self) -> &'a Tree {
        &self.session.trees[self.tid() as usize % self.session.trees.len()]
    }
}

impl Values for Call<'_> {
    #[inline(always)]
    fn word(&self, place: u32) -> u64 {
        match place {
            DURATION => self.duration,
            KEPT => self.record.get(field::VALUES).map_or(0, |word| word.load(Relaxed)),
            _ => self.frame_word(place),
        }
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        // SAFETY: that is the slice's own length.
        unsafe { self.read_some(address, bytes.as_mut_ptr(), bytes.len()) == bytes.len() as u64 }
    }
}
