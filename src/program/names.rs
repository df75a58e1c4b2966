//! What compilers add to names, and how to take it off again.

use crate::elf::demangle;
use std::borrow::Cow;

/// Suffixes that only keep a private name unique.
const UNIQUENESS: [&str; 4] = [".llvm.", ".lto_priv.", ".__uniq.", ".localalias"];

/// The name without any suffix that only keeps it unique.
pub fn plain(name: &str) -> &str {
    let suffixes = &name[base(name).len()..];
    let cut = UNIQUENESS.iter().filter(|_| !suffixes.is_empty()).filter_map(|suffix| suffixes.find(suffix)).min();
    // What follows such a suffix, as in `f.lto_priv.0.cold`, is still part of the name.
    let is_last = |&cut: &usize| suffixes[cut + 1..].split('.').skip(1).all(|part| is_number(part) || part == "llvm");
    cut.filter(is_last).map_or(name, |cut| &name[..name.len() - suffixes.len() + cut])
}

/// The symbol of the source function that `name` was made from.
pub fn base(name: &str) -> &str {
    // Rust's legacy mangling writes `::` as `..` inside a name.
    let from = rust_hash(name).map_or(0, |hash| hash + 20);
    memchr::memchr(b'.', &name.as_bytes()[from..]).filter(|&dot| from + dot > 0).map_or(name, |dot| &name[..from + dot])
}

/// Where the `17h…E` of a Rust symbol starts.
fn rust_hash(name: &str) -> Option<usize> {
    let bytes = name.strip_prefix("_ZN").map(|_| name.as_bytes())?;
    // Suffixes have no capital E.
    let end = if bytes.ends_with(b"E") { bytes.len() - 1 } else { memchr::memrchr(b'E', bytes)? };
    let (start, digits) = bytes[..end].split_last_chunk::<16>()?;
    // No early exit: whether a digit is a letter cannot be predicted, and this runs millions of times.
    let is_hex =
        digits.iter().fold(true, |all, digit| all & ((digit.wrapping_sub(b'0') < 10) | (digit.wrapping_sub(b'a') < 6)));
    (is_hex && start.ends_with(b"17h")).then(|| end - 19)
}

pub fn is_rust(name: &str) -> bool {
    name.starts_with("_R") && name.as_bytes().get(2).is_some_and(|next| b"NIC".contains(next))
        || rust_hash(name).is_some()
}

/// Whether the compiler made the name up for an unnamed constant. Only some builds keep these.
pub fn is_label(name: &str) -> bool {
    [".L", ".str", "anon.", "GCC_except_table"].iter().any(|prefix| name.starts_with(prefix))
}

/// Whether a constant of this name is the programmer's own object, whose address may mean something.
pub fn has_identity(name: &str) -> bool {
    let made_up = ["__", "CSWTCH.", "switch.table.", "reltable.", "constinit", "C.", "._", "DW.ref.", "_ZT", "str."];
    !made_up.iter().any(|prefix| name.starts_with(prefix)) && !name.contains("__func__") && !name.contains("FUNCTION__")
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The name without the `.3` by which a compiler tells statics of one name apart.
pub fn without_number(name: &str) -> &str {
    let name = plain(name);
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    stem.strip_suffix('.').filter(|_| stem.len() < name.len()).unwrap_or(name)
}

/// The name without the `_0` by which C++ tells a function's statics of one name apart, and their guards.
fn without_discriminator(name: &str) -> &str {
    let is_local = name.starts_with("_ZZ") || name.starts_with("_ZGVZ");
    let split = || name.strip_suffix('_').map_or(name.rsplit_once('_'), |rest| rest.rsplit_once("__"));
    // The source's own name may end so too.
    let is_discriminator = |&(stem, number): &(&str, &str)| is_number(number) && demangle(stem) == demangle(name);
    is_local.then(split).flatten().filter(is_discriminator).map_or(name, |(stem, _)| stem)
}

/// Whether the compiler derived this function from another, as in `f.isra.0` and `f.cold`.
pub fn is_derived(name: &str) -> bool {
    without_number(name).len() > base(name).len()
}

/// Whether this is the rarely run part of a function, which shares that function's stack frame.
pub fn is_cold(name: &str) -> bool {
    without_number(name).ends_with(".cold")
}

/// Whether the name depends on what comes before it in the source.
pub fn is_positional(name: &str) -> bool {
    if is_rust(name) {
        ["closure", "shim", "_RNC"].iter().any(|mark| name.contains(mark))
    } else {
        without_discriminator(without_number(name)) != plain(name) || is_lambda(name)
    }
}

fn is_lambda(name: &str) -> bool {
    name.starts_with("_Z") && (name.contains("$_") || name.contains("Ul") && demangle(name).contains("{lambda"))
}

/// What stays the same in a name from one build to the next.
pub fn stem(name: &str, is_code: bool) -> Cow<'_, str> {
    let name = without_discriminator(without_number(name));
    if let Some(hash) = rust_hash(name) {
        name[..hash].into()
    } else if is_rust(name) || is_lambda(name) {
        without_positions(&demangle(name)).into()
    } else if name.starts_with("_GLOBAL__sub_I") {
        "_GLOBAL__sub_I".into()
    } else if let Some(rest) = name.strip_prefix("_ZL") {
        // C++ marks `static` in the name, and a part may leave that word out.
        if is_code { format!("_Z{rest}").into() } else { rest.trim_start_matches(|c: char| c.is_ascii_digit()).into() }
    } else if is_code || name.starts_with("DW.ref.") {
        name.into()
    } else {
        // clang calls a function's static `function.count`, and gcc `count.0`.
        name.rsplit('.').next().unwrap_or(name).into()
    }
}

/// The symbol that C++ would give `name` if it were declared `static`.
pub fn as_static(name: &str) -> String {
    name.strip_prefix("_Z").map_or_else(|| format!("_ZL{}{name}", name.len()), |rest| format!("_ZL{rest}"))
}

/// `text` without the numbers in `{closure#1}`, `{lambda()#2}` and `$_0`.
pub fn without_positions(text: &str) -> String {
    let mut kept = String::with_capacity(text.len());
    for c in text.chars() {
        if !(c.is_ascii_digit() && (kept.ends_with('#') || kept.ends_with("$_"))) {
            kept.push(c);
        }
    }
    kept
}

/// Whether a user who typed `typed` means the function that is shown as `shown`.
pub fn is_called(shown: &str, typed: &str) -> bool {
    let bare = without_parameters(shown);
    shown == typed || bare == typed || bare.strip_suffix(typed).is_some_and(|scope| scope.ends_with("::"))
}

/// A demangled C++ name without its parameter list.
pub fn without_parameters(shown: &str) -> &str {
    let mut depth = 0;
    let Some(close) = shown.rfind(')').filter(|&close| !shown[close..].contains("::")) else { return shown };
    let open = shown[..=close].rfind(|c| {
        depth += i32::from(c == ')') - i32::from(c == '(');
        depth == 0
    });
    &shown[..open.unwrap_or(shown.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUST: &str = "_ZN44_$LT$case..Flat$u20$as$u20$case..Pricing$GT$5price17h0123456789abcdefE";

    #[test]
    fn suffixes_that_only_keep_names_unique_derive_nothing() {
        for name in ["f", "f.llvm.123", "f.lto_priv.0", "f.localalias", "f.7", RUST, &format!("{RUST}.llvm.9")] {
            assert!(!is_derived(name), "{name}");
        }
        for name in ["f.isra.0", "f.cold", "f.lto_priv.0.cold", "f.part.0.lto_priv.1", &format!("{RUST}.specialized.1")]
        {
            assert!(is_derived(name), "{name}");
        }
    }

    #[test]
    fn stems_survive_renumbering_and_new_hashes() {
        assert_eq!(stem("count.3", false), stem("answer.count", false));
        assert_eq!(stem(RUST, true), stem(&RUST.replace("0123", "ffff"), true));
        assert_eq!(stem("_ZZ4mainENKUlvE_clEv", true), stem("_ZZ4mainENKUlvE0_clEv", true));
        for name in ["_ZZ1fvE5count_0", "_ZZ1fvE5count__12_"] {
            assert_eq!(stem(name, false), "_ZZ1fvE5count");
        }
        assert_eq!(stem("_ZGVZ1fvE5count_0", false), "_ZGVZ1fvE5count");
        assert_ne!(stem("_ZZ1fvE3x_0", false), stem("_ZZ1fvE3x_1", false));
        assert_ne!(stem("_Z1fi", true), stem("_Z1fl", true));
    }

    #[test]
    fn users_may_leave_out_scopes_and_parameters() {
        assert!(is_called("shop::Cart::add(std::function<void (int)>) const", "Cart::add"));
        assert!(!is_called("shop::readd(int)", "add"));
    }
}
