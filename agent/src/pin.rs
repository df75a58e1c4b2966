//! Which version a call runs. Pure, so that the gate, hotfix and the model test all use this very code.

use crate::Phase;

/// Where a call's return address lies. It has 39 bits, so two slots that are 4 TiB apart look alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(u64);

impl Slot {
    const BITS: u32 = 39;

    pub fn at(address: u64) -> Self {
        Self((address >> 3) & ((1 << Self::BITS) - 1))
    }

    fn is_below(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0) >> (Self::BITS - 1) & 1 == 1
    }
}

/// Groups old functions by the gated functions that they may jump to. Less than [`Class::COUNT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class(pub u8);

impl Class {
    pub const COUNT: u8 = 64;
    /// Makes no tail call to a gated function.
    pub const NONE: Self = Self(0);
    /// May make a tail call to any.
    pub const ANY: Self = Self(1);

    pub fn bit(self) -> u64 {
        1 << (self.0 % Self::COUNT)
    }
}

/// A call that arrives at a gate.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub slot: Slot,
    /// Of the function that is entered.
    pub class: Class,
    /// A bit for each class that may reach this function by a tail call.
    pub tail_callers: u64,
    /// It lies in no stack, and just above the own stack of every thread but the main one.
    pub thread_pointer: Slot,
}

impl Entry {
    /// Whether this may be a new outermost call, from which others could reach `slot`.
    fn may_enclose(self, slot: Slot) -> bool {
        let is_on_another_stack = slot.is_below(self.thread_pointer) && self.thread_pointer.is_below(self.slot);
        !self.slot.is_below(slot) && !is_on_another_stack
    }
}

/// Says that none of a thread's calls in old code lies above `slot`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub slot: Slot,
    /// Of the function that was last known to run at `slot`.
    pub class: Class,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Made by the gate, which cannot tell whether it runs in a signal handler on another stack. So it
    /// holds only while every entry is at the very same slot.
    Own,
    /// Made by hotfix from a stack walk. It holds through entries below it, or on another stack.
    Issued,
    /// Like `Issued`, and the call at the slot began after the gates opened.
    Redeemed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pin {
    /// The thread is in no call that came through a gate to old code.
    Clear,
    /// Likewise, but it may be about to begin one. hotfix must see this before the gate rereads the phase.
    Entering,
    /// It may be in old code, and only a look at its stack can tell.
    Held,
    /// Like `Held`, after a ticket that had been redeemed: hotfix may not have seen that in time.
    Lapsed,
    /// It may be in old code, and its next entry at the ticket's slot may show that it has left.
    Ticket(Ticket),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Old,
    New,
}

impl Pin {
    /// The gate's decision while draining or switched: the thread's next pin, and where the call goes once
    /// that is stored. With no version, the gate reads the phase again and asks once more.
    pub fn enter(self, phase: Phase, entry: Entry) -> (Self, Option<Version>) {
        let has_left = match self {
            Self::Clear | Self::Entering => true,
            Self::Held | Self::Lapsed => false,
            Self::Ticket(ticket) => {
                ticket.slot == entry.slot && (entry.tail_callers | Class::ANY.bit()) & ticket.class.bit() == 0
            }
        };
        if has_left && phase == Phase::Switched {
            return (Self::Clear, Some(Version::New));
        }
        let ticket = |stage| Self::Ticket(Ticket { slot: entry.slot, class: entry.class, stage });
        let next = match self {
            Self::Clear => return (Self::Entering, None),
            Self::Entering => ticket(Stage::Own),
            Self::Ticket(Ticket { stage: Stage::Issued, .. }) if has_left => ticket(Stage::Redeemed),
            Self::Ticket(Ticket { slot, stage, .. }) if slot == entry.slot => ticket(stage),
            Self::Ticket(Ticket { slot, stage, .. }) if stage != Stage::Own && !entry.may_enclose(slot) => self,
            Self::Ticket(Ticket { stage: Stage::Redeemed, .. }) | Self::Lapsed => Self::Lapsed,
            Self::Ticket(_) | Self::Held => Self::Held,
        };
        (next, Some(Version::Old))
    }

    /// hotfix's decision for a stopped thread whose outermost frame in old code is at `slot`, outside any
    /// signal handler.
    pub fn issue(self, phase: Phase, slot: Slot, class: Class) -> Self {
        match self {
            // Such a thread may be in new code already.
            Self::Clear | Self::Entering if phase == Phase::Switched => self,
            Self::Ticket(ticket) if ticket.slot == slot && ticket.stage == Stage::Own => {
                Self::Ticket(Ticket { stage: Stage::Redeemed, ..ticket })
            }
            Self::Ticket(ticket) if ticket.slot == slot => self,
            _ => Self::Ticket(Ticket { slot, class, stage: Stage::Issued }),
        }
    }

    /// Whether all of the thread's calls are known to have come through gates.
    pub fn is_drained(self) -> bool {
        matches!(self, Self::Ticket(Ticket { stage: Stage::Redeemed, .. }) | Self::Lapsed)
    }

    /// Whether the call at `slot`, if there is one, is known to have come through a gate.
    pub fn vouches_for(self, slot: Slot) -> bool {
        matches!(self, Self::Ticket(ticket) if ticket.slot == slot && ticket.stage != Stage::Issued)
    }
}

/// A [`Pin`] in 64 bits, so that a gate changes it in one step, whatever a signal handler or hotfix does.
///
/// The two lowest bytes let hotfix unpin a thread that it has not stopped. It writes a tag to one before it
/// looks at the thread, and to the other if the look is clear. Every entry zeroes both, so they are equal
/// only if the thread has not come back since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Word(pub u64);

impl Word {
    /// The offset of the byte that is written before the look.
    pub const WATCH: u64 = 0;
    /// The offset of the byte that is written after it.
    pub const RELEASE: u64 = 1;

    const KIND: u32 = 16;
    const CLASS: u32 = 19;
    const SLOT: u32 = 64 - Slot::BITS;

    pub fn pin(self) -> Pin {
        let ticket = |stage| {
            let class = Class((self.0 >> Self::CLASS) as u8 % Class::COUNT);
            Pin::Ticket(Ticket { slot: Slot(self.0 >> Self::SLOT), class, stage })
        };
        let watch = self.byte(Self::WATCH);
        match self.0 >> Self::KIND & 7 {
            _ if watch != 0 && watch == self.byte(Self::RELEASE) => Pin::Clear,
            0 => Pin::Clear,
            1 => Pin::Entering,
            2 => ticket(Stage::Own),
            3 => ticket(Stage::Issued),
            4 => ticket(Stage::Redeemed),
            5 => Pin::Lapsed,
            _ => Pin::Held,
        }
    }

    /// A tag that releases nothing until it has been written to both bytes.
    pub fn fresh_tag(self) -> u8 {
        self.byte(Self::RELEASE) % u8::MAX + 1
    }

    fn byte(self, offset: u64) -> u8 {
        (self.0 >> (8 * offset)) as u8
    }
}

impl From<Pin> for Word {
    fn from(pin: Pin) -> Self {
        Self(match pin {
            Pin::Clear => 0,
            Pin::Entering => 1 << Self::KIND,
            Pin::Ticket(Ticket { slot, class, stage }) => {
                (2 + stage as u64) << Self::KIND | u64::from(class.0) << Self::CLASS | slot.0 << Self::SLOT
            }
            Pin::Lapsed => 5 << Self::KIND,
            Pin::Held => 6 << Self::KIND,
        })
    }
}
