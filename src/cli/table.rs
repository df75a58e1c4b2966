//! Aligned columns of untrusted text.

use super::output::HEADING;
use hotfix::text::Plain;
use std::fmt::{self, Display};
use unicode_width::UnicodeWidthStr;

/// One long cell overflows, and does not push every row aside.
const WIDEST: usize = 40;

pub struct Table<const COLUMNS: usize> {
    rows: Vec<[String; COLUMNS]>,
}

impl<const COLUMNS: usize> Table<COLUMNS> {
    pub fn new(headings: [&str; COLUMNS]) -> Self {
        Self { rows: vec![headings.map(String::from)] }
    }

    pub fn row(&mut self, cells: [&dyn Display; COLUMNS]) {
        self.rows.push(cells.map(|cell| Plain(cell).to_string()));
    }
}

impl<const COLUMNS: usize> Display for Table<COLUMNS> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let widths: [usize; COLUMNS] = std::array::from_fn(|column| {
            self.rows.iter().map(|row| row[column].width()).filter(|&width| width <= WIDEST).max().unwrap_or(0)
        });
        let mut line = String::new();
        for (index, row) in self.rows.iter().enumerate() {
            line.clear();
            for (cell, width) in row.iter().zip(widths) {
                line.push_str(cell);
                line.extend(std::iter::repeat_n(' ', width.saturating_sub(cell.width()) + 2));
            }
            match index {
                0 => write!(f, "{HEADING}{}{HEADING:#}", line.trim_end())?,
                _ => write!(f, "\n{}", line.trim_end())?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Table;

    #[test]
    fn aligns_wide_scripts_and_escapes_controls() {
        let mut table = Table::new(["NAME", "N"]);
        table.row([&"修复补丁", &1]);
        table.row([&"a\n", &22]);
        let shown = anstream::adapter::strip_str(&table.to_string()).to_string();
        assert_eq!(shown, "NAME      N\n修复补丁  1\na\\n       22");
    }
}
