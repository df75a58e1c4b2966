//! Compiles a `--when` condition into the tests that the target runs.

use super::arguments::{Byte, Operands};
use super::clock::Clock;
use super::decode::from;
use super::expression::{Comparison, Condition, Literal, Operator};
use super::path::{Spot, suggestion};
use super::shape::{Extent, Form, Member, Variant, is_float};
use crate::types::{Scalar, ScalarClass};
use anyhow::{Context, Result, bail, ensure};
use hotfix_agent::probe::filter::{DURATION, Filter, HOPS, TESTS, TEXT, Test, key, kind};
use std::ops::RangeInclusive;

const WORD: Scalar = Scalar { class: ScalarClass::Unsigned, size: 8 };

/// The tests of one comparison. It holds if they all do, or if `inverted`, if not all do.
struct Compiled {
    tests: Vec<Test>,
    inverted: bool,
    at_return: bool,
}

pub fn compile(condition: &Condition, operands: &Operands, clock: Clock) -> Result<Filter> {
    let comparisons = condition.comparisons();
    let compiled = comparisons.iter().map(|comparison| compile_one(comparison, operands, clock));
    assemble(condition, &comparisons, &compiled.collect::<Result<Vec<_>>>()?)
}

fn assemble(condition: &Condition, comparisons: &[&Comparison], compiled: &[Compiled]) -> Result<Filter> {
    let mut tests: Vec<_> =
        compiled.iter().enumerate().flat_map(|(of, it)| it.tests.iter().map(move |&test| (of, test))).collect();
    // Those that need no system call go first, and may spare the others.
    tests.sort_by_key(|&(of, test)| (compiled[of].at_return, test.hops));
    let passes = |outcomes: u32| {
        condition.holds(&|comparison| {
            let of = comparisons.iter().position(|&other| std::ptr::eq(other, comparison)).expect("it is among them");
            (0..).zip(&tests).all(|(bit, test)| test.0 != of || outcomes >> bit & 1 == 1) != compiled[of].inverted
        })
    };
    let early = tests.iter().filter(|&&(of, _)| !compiled[of].at_return).count();
    Filter::new(&Vec::from_iter(tests.iter().map(|&(_, test)| test)), early, passes)
        .with_context(|| format!("a condition can make at most {TESTS} comparisons"))
}

fn compile_one(comparison: &Comparison, operands: &Operands, clock: Clock) -> Result<Compiled> {
    let Comparison { path, operator, literal } = comparison;
    if path.root == "ns" && path.parts.is_empty() && !operands.has("ns") {
        let nanoseconds = match literal {
            Literal::Time(time) => time.as_nanos() as f64,
            Literal::Integer(count) => *count as f64,
            Literal::Float(count) => *count,
            _ => bail!("compare `ns` with a time, such as 5ms"),
        };
        let ticks = Literal::Float(clock.ticks_in(nanoseconds));
        let test = compare(Test { place: DURATION, ..Test::default() }, *operator, &ticks)?;
        return Ok(Compiled { tests: vec![test], inverted: false, at_return: true });
    }
    let (operand, spot) = operands.follow(path)?;
    let compiler = Compiler { root: &operand.bytes, operator: *operator };
    let (tests, inverted) = compiler.tests(spot, literal).with_context(|| format!("cannot test `{}`", path.text))?;
    Ok(Compiled { tests, inverted, at_return: operand.at_return })
}

struct Compiler<'r> {
    root: &'r [Byte],
    operator: Operator,
}

impl Compiler<'_> {
    fn tests(&self, mut spot: Spot, literal: &Literal) -> Result<(Vec<Test>, bool)> {
        if let Literal::Text(text) = literal {
            return self.text(spot, text);
        }
        if let Literal::Name(_) = literal {
            spot.see_past_pointers();
        }
        let (scalar, literal) = match (spot.shape.form(), literal) {
            (Form::Variants(Some(tag), variants), Literal::Name(name)) => {
                return self.variant(spot, tag, variants, name);
            }
            (Form::Enum(scalar, names), Literal::Name(name)) => {
                let index = position(name, names.iter().map(|&(name, _)| name))?;
                (*scalar, &Literal::Integer(names[index].1))
            }
            (Form::Scalar(scalar) | Form::Enum(scalar, _), _) => (*scalar, literal),
            (Form::Pointer(_), _) => (WORD, literal),
            _ => bail!("`{}` is not a number; name one of its fields", spot.shape.ty),
        };
        Ok((vec![compare(self.load(&spot, scalar)?, self.operator, literal)?], false))
    }

    fn variant(&self, mut spot: Spot, tag: &Member, variants: &[Variant], name: &str) -> Result<(Vec<Test>, bool)> {
        let chosen = &variants[position(name, variants.iter().map(|variant| variant.name))?];
        let Form::Scalar(scalar) = *tag.shape.form() else { bail!("its variants are told apart in an unknown way") };
        spot.advance(tag.offset);
        // A variant with no tag of its own is the one that is none of the others, whose tags are consecutive.
        let tags =
            || variants.iter().filter_map(|variant| variant.tag).filter(|&tag| chosen.tag.is_none_or(|it| it == tag));
        let range = tags().min().unwrap_or(1)..=tags().max().unwrap_or(0);
        let negated = self.is_negated()? != chosen.tag.is_none();
        Ok((vec![within(self.load(&spot, scalar)?, range, negated)], false))
    }

    fn text(&self, mut spot: Spot, text: &str) -> Result<(Vec<Test>, bool)> {
        ensure!(text.len() < TEXT, "a string can have at most {} bytes", TEXT - 1);
        if !spot.as_text {
            spot.see_past_pointers();
        }
        let (mut tests, mut length) = (Vec::new(), text.len() as u64 + 1);
        match (spot.shape.form(), text.chars().next().filter(|c| c.len_utf8() == text.len())) {
            (Form::Pointer(_), _) => spot.hops.push(0),
            (Form::Array(element, count), _) if element.is_char() && !spot.hops.is_empty() => {
                length -= u64::from(*count == Some(length - 1));
            }
            (Form::Sequence(sequence), _) if let (None, Extent::Count(at)) = (&sequence.element, sequence.extent) => {
                length -= 1;
                let mut count = spot.clone();
                count.advance(at);
                tests.push(within(self.load(&count, WORD)?, length.into()..=length.into(), false));
                spot.advance(sequence.pointer);
                spot.hops.push(0);
            }
            (Form::Scalar(_) | Form::Character, Some(c)) => {
                let test = self.load(&spot, Scalar { size: spot.shape.size, ..WORD })?;
                return Ok((vec![compare(test, self.operator, &Literal::Integer(u32::from(c).into()))?], false));
            }
            _ => bail!("`{}` is not a string that can be compared", spot.shape.ty),
        }
        let mut test = Test { kind: kind::TEXT, length, ..self.load(&spot, WORD)? };
        test.text[..text.len()].copy_from_slice(text.as_bytes());
        tests.extend((length > 0).then_some(test));
        Ok((tests, self.is_negated()?))
    }

    fn is_negated(&self) -> Result<bool> {
        ensure!(matches!(self.operator, Operator::Equal | Operator::Unequal), "only == and != apply to it");
        Ok(self.operator == Operator::Unequal)
    }

    /// A test that reads the scalar at `spot`, and has no bounds yet.
    fn load(&self, spot: &Spot, scalar: Scalar) -> Result<Test> {
        let kind = match scalar.class {
            ScalarClass::Bool | ScalarClass::Unsigned => kind::UNSIGNED,
            ScalarClass::Signed => kind::SIGNED,
            _ if is_float(scalar) => kind::FLOAT,
            _ => bail!("only integers, `float` and `double` can be compared"),
        };
        let whole = if scalar.class == ScalarClass::Bool { 1 } else { 8 * scalar.size.clamp(1, 16) as u32 };
        let (shift, bits) = spot.bits.unwrap_or((0, whole));
        ensure!(shift + bits <= 64, "it is wider than 64 bits");
        ensure!(spot.hops.len() <= HOPS, "it lies behind more than {HOPS} pointers");
        let length = (shift + bits).div_ceil(8);
        let first = if spot.hops.is_empty() { length } else { 8 };
        let at =
            Byte::run(from(self.root, spot.offset), first).context("the optimiser has left it in no known place")?;
        ensure!(at % 8 + first <= 8, "it is not aligned");
        let mut test = Test { place: at / 8, kind, shift, bits, length: length.into(), ..Test::default() };
        test.hops = spot.hops.len() as u32;
        test.shift += at % 8 * 8;
        for (to, &offset) in test.offsets.iter_mut().zip(&spot.hops) {
            *to = offset.try_into().context("it is too far from its pointer")?;
        }
        Ok(test)
    }
}

/// Which of `names` is meant, with or without its scope.
fn position<'n>(typed: &str, names: impl Iterator<Item = &'n str>) -> Result<usize> {
    let (names, bare) = (Vec::from_iter(names), typed.rsplit("::").next().unwrap_or(typed));
    let found = names.iter().position(|&name| name == bare);
    found.with_context(|| format!("it has no value called `{typed}`{}", suggestion(bare, &names)))
}

/// Gives `test` the bounds under which its value compares with `literal` as `operator` asks.
fn compare(test: Test, operator: Operator, literal: &Literal) -> Result<Test> {
    // The nearest values of the type at or above the literal, and at or below it.
    let (above, below) = match *literal {
        Literal::Integer(value) if test.kind == kind::FLOAT => float_neighbours(test.bits, value as f64),
        Literal::Float(value) if test.kind == kind::FLOAT => float_neighbours(test.bits, value),
        // As in C, where `size == -1` is how a failure is tested for.
        Literal::Integer(-1)
            if test.kind == kind::UNSIGNED && matches!(operator, Operator::Equal | Operator::Unequal) =>
        {
            (*extremes(&test).end(), *extremes(&test).end())
        }
        Literal::Integer(value) => (value, value),
        Literal::Float(value) => (value.ceil() as i128, value.floor() as i128),
        Literal::Name(ref name) => {
            bail!("`{name}` is not a constant; compare with a number, a string or an enumerator")
        }
        Literal::Time(_) => bail!("only `ns` can be compared with a time"),
        Literal::Text(_) => bail!("it is not a string"),
    };
    let range = match operator {
        Operator::Equal | Operator::Unequal => above..=below,
        Operator::Less => i128::MIN..=above.saturating_sub(1),
        Operator::AtMost => i128::MIN..=below,
        Operator::Greater => below.saturating_add(1)..=i128::MAX,
        Operator::AtLeast => above..=i128::MAX,
    };
    Ok(within(test, range, operator == Operator::Unequal))
}

/// Floats are ranked like integers: 0 for +0.0, -1 for -0.0, and so on outwards to the infinities.
fn float_neighbours(bits: u32, value: f64) -> (i128, i128) {
    let size = if bits == 32 { (value as f32).abs().to_bits().into() } else { i128::from(value.abs().to_bits()) };
    match size {
        0 => (-1, 0),
        _ if value < 0.0 => (!size, !size),
        _ => (size, size),
    }
}

fn extremes(test: &Test) -> RangeInclusive<i128> {
    let largest = match test.kind {
        kind::UNSIGNED => return 0..=(1 << test.bits) - 1,
        kind::SIGNED => (1 << (test.bits - 1)) - 1,
        _ => float_neighbours(test.bits, f64::INFINITY).0,
    };
    !largest..=largest
}

fn within(test: Test, range: RangeInclusive<i128>, negated: bool) -> Test {
    let all = extremes(&test);
    let (low, high) = (*range.start().max(all.start()), *range.end().min(all.end()));
    // A float's rank sorts as a signed integer does.
    let key = |rank: i128| key(test.kind.min(kind::SIGNED), test.bits, rank as u64);
    let unused = u64::MAX.checked_shr(test.bits).unwrap_or(0);
    let (low, high) = if low > high { (1, 0) } else { (key(low), key(high) | unused) };
    Test { low, high, negated: negated.into(), ..test }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Operator::{AtLeast, AtMost, Equal, Greater, Less, Unequal};
    use hotfix_agent::probe::filter::Values;
    use std::cmp::Ordering;

    struct Words<'w>(&'w [u64]);

    impl Values for Words<'_> {
        fn word(&self, place: u32) -> u64 {
            self.0[place as usize]
        }

        fn read(&self, _: u64, _: &mut [u8]) -> bool {
            false
        }
    }

    fn check(test: Test, word: u64, literal: &Literal, order: Option<Ordering>) {
        let is = |wanted: fn(Ordering) -> bool| order.is_some_and(wanted);
        let (equal, less, greater) = (is(Ordering::is_eq), is(Ordering::is_lt), is(Ordering::is_gt));
        let expected = [equal, !equal, less, less || equal, greater, greater || equal];
        for (operator, expected) in [Equal, Unequal, Less, AtMost, Greater, AtLeast].into_iter().zip(expected) {
            let holds = compare(test, operator, literal).unwrap().holds(&Words(&[word]));
            assert_eq!(holds, expected, "{word:#x} {operator:?} {literal:?} as {test:?}");
        }
    }

    #[test]
    fn integers_of_any_width_compare_as_numbers_do() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (bits, word, signed) = (random.u32(1..=64), random.u64(..), random.bool());
            let test = Test { bits, shift: random.u32(..=64 - bits), kind: signed.into(), ..Test::default() };
            let top = word >> test.shift << (64 - bits);
            let value = if signed { i128::from(top as i64) } else { i128::from(top) } >> (64 - bits);
            let other = value + (random.i128(..) >> random.u32(50..128) >> random.u32(..64));
            if other != -1 {
                check(test, word, &Literal::Integer(other), Some(value.cmp(&other)));
            }
            if bits < 50 {
                let other = value as f64 + f64::from(random.i8(-3..4)) / 2.0;
                check(test, word, &Literal::Float(other), (value as f64).partial_cmp(&other));
            }
        }
    }

    #[test]
    fn floats_compare_as_the_processor_would() {
        let sizes = [0.0, 5e-324, 1e-45, 0.1, 1.0, 1.0 + f64::EPSILON, 3e38, f64::MAX, f64::INFINITY, f64::NAN];
        let values = sizes.into_iter().flat_map(|size| [size, -size]);
        for (value, other) in values.clone().flat_map(|a| values.clone().filter(|b| !b.is_nan()).map(move |b| (a, b))) {
            let double = Test { kind: kind::FLOAT, ..Test::default() };
            check(double, value.to_bits(), &Literal::Float(other), value.partial_cmp(&other));
            let order = (value as f32).partial_cmp(&(other as f32));
            check(Test { bits: 32, ..double }, (value as f32).to_bits().into(), &Literal::Float(other), order);
        }
    }

    #[test]
    fn the_target_decides_as_the_condition_does_however_its_tests_are_split() {
        fn make(random: &mut fastrand::Rng, places: std::ops::Range<u32>) -> String {
            if places.len() == 1 {
                return format!("{}v{}", ["", "!"][random.usize(..2)], places.start);
            }
            let middle = random.u32(places.start + 1..places.end);
            let (left, right) = (make(random, places.start..middle), make(random, middle..places.end));
            format!("{}({left} {} {right})", ["", "!"][random.usize(..2)], ["&&", "||"][random.usize(..2)])
        }
        let mut random = fastrand::Rng::with_seed(1);
        for count in (1..=TESTS as u32).cycle().take(200) {
            let condition: Condition = make(&mut random, 0..count).parse().unwrap();
            let compiled = (0..count).map(|place| Compiled {
                tests: vec![within(Test { place, ..Test::default() }, 1..=1, false)],
                inverted: false,
                at_return: random.bool(),
            });
            let filter = assemble(&condition, &condition.comparisons(), &Vec::from_iter(compiled)).unwrap();
            for words in (0..20).map(|_| [0; TESTS].map(|_| random.u64(..2))) {
                let expected = condition.holds(&|it| words[it.path.root[1..].parse::<usize>().unwrap()] == 1);
                let values = Words(&words);
                assert_eq!(filter.at_entry(&values).is_some_and(|node| filter.at_return(node, &values)), expected);
            }
        }
    }
}
