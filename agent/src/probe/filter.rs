//! `--when`, as the target runs it: a few comparisons, and a table of which outcomes can still pass.

pub const TESTS: usize = 8;
pub const HOPS: usize = 4;
pub const TEXT: usize = 64;

/// The [`Test::place`] of the call's duration, in ticks.
pub const DURATION: u32 = u32::MAX;

/// How a test reads its value.
pub mod kind {
    pub const UNSIGNED: u32 = 0;
    pub const SIGNED: u32 = 1;
    pub const FLOAT: u32 = 2;
    /// The last hop reads bytes, which must be those of [`Test::text`](super::Test::text).
    pub const TEXT: u32 = 3;
}

/// What a test can look at.
pub trait Values {
    /// A word of the call's frame, by its index.
    fn word(&self, place: u32) -> u64;
    /// Fills all of `bytes`, or says that the address is bad.
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool;
}

/// Whether a value lies in a range. Behind a bad pointer it never does, even if the test is negated.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Test {
    pub place: u32,
    pub kind: u32,
    /// The value is `bits` bits of the word, from bit `shift` up.
    pub shift: u32,
    pub bits: u32,
    /// Inclusive bounds on its [`key`].
    pub low: u64,
    pub high: u64,
    pub negated: u32,
    /// This often, the word is replaced by the one that it points to, at the next of `offsets`.
    pub hops: u32,
    pub offsets: [u32; HOPS],
    /// How many bytes the last hop reads.
    pub length: u64,
    pub text: [u8; TEXT],
}

/// The tests run in order. Their outcomes so far, as bits after a leading one, are a *node*.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Filter {
    /// How many tests run at the entry, and how many in all. The rest run at the return.
    pub early: u32,
    pub count: u32,
    /// A bit for each node from which the call can no longer pass.
    pub hopeless: [u64; (2 << TESTS) / 64],
    pub tests: [Test; TESTS],
}

/// The lowest `bits` bits of `value`, as an unsigned word that sorts as values of that kind do.
#[inline]
pub fn key(kind: u32, bits: u32, value: u64) -> u64 {
    const SIGN: u64 = 1 << 63;
    let top = value.wrapping_shl(64_u32.wrapping_sub(bits));
    match kind {
        kind::UNSIGNED => top,
        kind::FLOAT if top & SIGN != 0 => !top,
        _ => top ^ SIGN,
    }
}

impl Default for Test {
    fn default() -> Self {
        let (offsets, text) = ([0; HOPS], [0; TEXT]);
        Self { place: 0, kind: 0, shift: 0, bits: 64, low: 0, high: 0, negated: 0, hops: 0, offsets, length: 8, text }
    }
}

impl Test {
    #[inline(always)]
    pub fn holds(&self, values: &impl Values) -> bool {
        let word = values.word(self.place);
        let found = if self.hops == 0 { Some(self.is_in_range(word)) } else { self.is_behind(word, values) };
        found == Some(self.negated == 0)
    }

    #[inline(always)]
    fn is_in_range(&self, word: u64) -> bool {
        (self.low..=self.high).contains(&key(self.kind, self.bits, word.wrapping_shr(self.shift)))
    }

    #[cold]
    #[inline(never)]
    fn is_behind(&self, mut word: u64, values: &impl Values) -> Option<bool> {
        // Filling this in any other way makes the compiler use vector registers, which then have to be saved.
        let mut words = [0; TEXT / 8].map(|word| core::hint::black_box::<u64>(word).to_le_bytes());
        let bytes = words.as_flattened_mut();
        for (hop, &offset) in (1..=self.hops).zip(&self.offsets) {
            let part = bytes.get_mut(..if hop == self.hops { self.length as usize } else { 8 })?;
            if word == 0 || !values.read(word.wrapping_add(offset.into()), part) {
                return None;
            }
            word = u64::from_le_bytes(*bytes.first_chunk()?);
        }
        Some(match self.kind {
            kind::TEXT => bytes.iter().zip(&self.text).take(self.length as usize).all(|(a, b)| a == b),
            _ => self.is_in_range(word),
        })
    }
}

impl Filter {
    /// `passes` decides by the outcomes of all the tests: bit `i` of its argument is that of `tests[i]`.
    /// `None` if there are too many.
    pub fn new(tests: &[Test], early: usize, passes: impl Fn(u32) -> bool) -> Option<Self> {
        let count = tests.len() as u32;
        let mut filter = Self { early: early as u32, count, hopeless: [u64::MAX; _], ..Self::default() };
        filter.tests.get_mut(..tests.len())?.copy_from_slice(tests);
        for outcomes in (0..1 << count).filter(|&outcomes| passes(outcomes)) {
            let mut node = 1;
            for index in 0..=count {
                filter.hopeless[node / 64] &= !(1 << (node % 64));
                node = 2 * node + (outcomes >> index & 1) as usize;
            }
        }
        Some(filter)
    }

    /// The node at which the return goes on, unless the call cannot pass.
    #[inline(always)]
    pub fn at_entry(&self, values: &impl Values) -> Option<u16> {
        self.run(self.tests.get(..self.early as usize)?, 1, values)
    }

    #[inline(always)]
    pub fn at_return(&self, node: u16, values: &impl Values) -> bool {
        self.tests.get(self.early as usize..self.count as usize).and_then(|late| self.run(late, node, values)).is_some()
    }

    #[inline(always)]
    pub fn needs_return(&self) -> bool {
        self.early != self.count
    }

    #[inline(always)]
    fn run(&self, tests: &[Test], node: u16, values: &impl Values) -> Option<u16> {
        tests.iter().try_fold(node, |node, test| {
            let node = node << 1 | u16::from(test.holds(values));
            (self.hopeless.get(usize::from(node / 64))? >> (node % 64) & 1 == 0).then_some(node)
        })
    }
}
