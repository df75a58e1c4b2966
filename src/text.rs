//! Text from targets, patches and users, made safe to show.

use std::fmt::{self, Display, Write};

/// Shows a value with its control and direction-changing characters escaped, so that it stays one
/// line of plain text in a terminal.
pub struct Plain<T>(pub T);

impl<T: Display> Display for Plain<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut shown = String::new();
        for c in self.0.to_string().chars() {
            if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                write!(shown, "{}", c.escape_default())?;
            } else {
                shown.push(c);
            }
        }
        f.pad(&shown)
    }
}

#[cfg(test)]
mod tests {
    use super::Plain;

    #[test]
    fn escapes_controls_and_keeps_every_script() {
        assert_eq!(Plain("a\x1b[2J\n修复\u{202e}").to_string(), r"a\u{1b}[2J\n修复\u{202e}");
    }
}
