//! The little language of `--when`, `--show` and `get`.
//!
//! ```text
//! condition = all { "||" all }          all = one { "&&" one }
//! one       = "!" one | "(" condition ")" | path [ operator literal ]
//! path      = name { "." name | "->" name | "[" number "]" } | "*" path | "str(" path ")"
//! ```

use anyhow::{Context, Result, anyhow, ensure};
use regex::Regex;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

/// Far more than the few comparisons that a probe can hold. It also bounds the parser's recursion.
const MOST_TOKENS: usize = 256;

/// A variable or an argument, and the steps to a part of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Path {
    /// As it was typed.
    pub text: String,
    pub root: String,
    pub parts: Vec<Part>,
    /// Whether the pointer at its end is to be read as a C string.
    pub as_text: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Field(String),
    Index(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Compare(Comparison),
    Not(Box<Condition>),
    All(Vec<Condition>),
    Any(Vec<Condition>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Comparison {
    pub path: Path,
    pub operator: Operator,
    pub literal: Literal,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Literal {
    Integer(i128),
    Float(f64),
    Time(Duration),
    Text(String),
    /// An enumerator or a variant.
    Name(String),
}

impl FromStr for Path {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Parser::whole(text, Parser::path)
    }
}

impl FromStr for Condition {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Parser::whole(text, Parser::any)
    }
}

struct Parser<'t> {
    tokens: Vec<&'t str>,
    next: usize,
}

impl<'t> Parser<'t> {
    fn whole<T>(text: &'t str, parse: fn(&mut Self) -> Result<T>) -> Result<T> {
        // A fraction is three tokens, since `pair.0.1` is a path.
        const TOKEN: &str = r#""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|(?:[\w$]|::)+|->|[=!<>]=|&&|\|\||\S"#;
        static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new(TOKEN).expect("it is valid"));
        let mut parser = Self { tokens: PATTERN.find_iter(text).map(|token| token.as_str()).collect(), next: 0 };
        ensure!(parser.tokens.len() <= MOST_TOKENS, "it has more than {MOST_TOKENS} words and signs");
        let parsed = parse(&mut parser)?;
        if parser.next < parser.tokens.len() { Err(parser.expected("the end")) } else { Ok(parsed) }
    }

    fn peek(&self) -> &'t str {
        self.tokens.get(self.next).copied().unwrap_or_default()
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        self.next += usize::from(found);
        found
    }

    fn expected(&self, what: &str) -> anyhow::Error {
        match self.peek() {
            "" => anyhow!("expected {what} at the end"),
            token => anyhow!("expected {what}, not `{token}`"),
        }
    }

    fn close(&mut self, bracket: &str) -> Result<()> {
        if self.eat(bracket) { Ok(()) } else { Err(self.expected(&format!("`{bracket}`"))) }
    }

    fn word(&mut self, what: &str) -> Result<&'t str> {
        let word = self.peek();
        ensure!(word.starts_with(|c: char| c.is_alphanumeric() || "_$".contains(c)), self.expected(what));
        self.next += 1;
        Ok(word)
    }

    fn any(&mut self) -> Result<Condition> {
        self.joined("||", |parser| parser.joined("&&", Self::one).map(Condition::All)).map(Condition::Any)
    }

    fn joined(&mut self, sign: &str, part: fn(&mut Self) -> Result<Condition>) -> Result<Vec<Condition>> {
        let mut parts = vec![part(self)?];
        while self.eat(sign) {
            parts.push(part(self)?);
        }
        Ok(parts)
    }

    fn one(&mut self) -> Result<Condition> {
        use Operator::{AtLeast, AtMost, Equal, Greater, Less, Unequal};
        if self.eat("!") {
            return Ok(Condition::Not(self.one()?.into()));
        }
        if self.eat("(") {
            let inner = self.any()?;
            return self.close(")").map(|()| inner);
        }
        ensure!(!self.peek().starts_with(char::is_numeric), "put the name first, as in `price > 100`");
        let path = self.path()?;
        ensure!(self.peek() != "=", "write `==` to compare");
        let signs = [("==", Equal), ("!=", Unequal), ("<", Less), ("<=", AtMost), (">", Greater), (">=", AtLeast)];
        let (operator, literal) = match signs.into_iter().find(|(sign, _)| self.eat(sign)) {
            Some((_, operator)) => (operator, self.literal()?),
            None => (Unequal, Literal::Integer(0)),
        };
        Ok(Condition::Compare(Comparison { path, operator, literal }))
    }

    fn path(&mut self) -> Result<Path> {
        let start = self.next;
        let mut path = if self.eat("*") {
            let mut path = self.path()?;
            path.parts.push(Part::Index(0));
            path
        } else if self.tokens[start..].starts_with(&["str", "("]) {
            self.next += 2;
            let inner = self.path()?;
            self.close(")").map(|()| Path { as_text: true, ..inner })?
        } else {
            let root = self.word("a name")?.into();
            Path { text: String::new(), root, parts: self.parts()?, as_text: false }
        };
        path.text = self.tokens[start..self.next].concat();
        Ok(path)
    }

    fn parts(&mut self) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        loop {
            if self.eat(".") || self.eat("->") {
                parts.push(Part::Field(self.word("a field's name")?.into()));
            } else if self.eat("[") {
                let index = self.word("an index")?;
                parts.push(Part::Index(index.parse().ok().with_context(|| format!("`{index}` is not an index"))?));
                self.close("]")?;
            } else {
                return Ok(parts);
            }
        }
    }

    fn literal(&mut self) -> Result<Literal> {
        let token = self.peek();
        if token.len() > 1 && token.starts_with(['"', '\'']) {
            self.next += 1;
            let text = serde_json::from_str(&format!("\"{}\"", &token[1..token.len() - 1]));
            return text.map(Literal::Text).with_context(|| format!("{token} is not a string as JSON writes it"));
        }
        let mut text =
            String::from(if self.eat("-") { "-" } else { "" }) + self.word("a number, a string or a name")?;
        if !text.trim_start_matches('-').starts_with(char::is_numeric) {
            return Ok(match text.as_str() {
                "true" => Literal::Integer(1),
                "false" | "null" | "NULL" | "nullptr" => Literal::Integer(0),
                _ => Literal::Name(text),
            });
        }
        for sign in [".", "-", "+"] {
            if (sign == "." || text.ends_with(['e', 'E'])) && self.eat(sign) {
                text = text + sign + self.word("digits")?;
            }
        }
        number(&text.replace('_', "")).with_context(|| format!("`{text}` is neither a number nor a time such as 5ms"))
    }
}

fn number(text: &str) -> Option<Literal> {
    let radix = if text.trim_start_matches('-').starts_with("0x") { 16 } else { 10 };
    let integer = i128::from_str_radix(&text.replacen("0x", "", 1), radix).map(Literal::Integer).ok();
    let time = || humantime::parse_duration(&text.replace('µ', "u")).map(Literal::Time).ok();
    integer.or_else(|| text.parse().map(Literal::Float).ok()).or_else(time)
}

impl Condition {
    /// Its comparisons, from left to right.
    pub fn comparisons(&self) -> Vec<&Comparison> {
        match self {
            Self::Compare(comparison) => vec![comparison],
            Self::Not(inner) => inner.comparisons(),
            Self::All(parts) | Self::Any(parts) => parts.iter().flat_map(Self::comparisons).collect(),
        }
    }

    pub fn holds(&self, outcome: &impl Fn(&Comparison) -> bool) -> bool {
        match self {
            Self::Compare(comparison) => outcome(comparison),
            Self::Not(inner) => !inner.holds(outcome),
            Self::All(parts) => parts.iter().all(|part| part.holds(outcome)),
            Self::Any(parts) => parts.iter().any(|part| part.holds(outcome)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn literal(text: &str) -> Literal {
        format!("x == {text}").parse::<Condition>().unwrap().comparisons()[0].literal.clone()
    }

    #[test]
    fn reads_literals_as_c_and_rust_write_them() {
        assert_eq!(literal("-0x1e"), Literal::Integer(-30));
        assert_eq!(literal("1_000"), Literal::Integer(1000));
        assert_eq!(literal("-2.5e-3"), Literal::Float(-0.0025));
        assert_eq!(literal("1.5ms"), Literal::Time(Duration::from_micros(1500)));
        assert_eq!(literal(r#""a \"&&\"\n""#), Literal::Text("a \"&&\"\n".into()));
        assert_eq!(literal("'修'"), Literal::Text("修".into()));
        assert_eq!(literal("Side::Buy"), Literal::Name("Side::Buy".into()));
    }

    #[test]
    fn reads_paths() {
        let path: Path = "str( *shop::all[2]->pair.0.1 )".parse().unwrap();
        let field = |name: &str| Part::Field(name.into());
        assert_eq!(path.parts, [Part::Index(2), field("pair"), field("0"), field("1"), Part::Index(0)]);
        assert_eq!((&*path.root, &*path.text, path.as_text), ("shop::all", "str(*shop::all[2]->pair.0.1)", true));
    }

    #[test]
    fn and_binds_tighter_than_or() {
        let condition: Condition = "a || b && !(c || d)".parse().unwrap();
        for set in 0..16 {
            let [a, b, c, d] = [0, 1, 2, 3].map(|bit| set >> bit & 1 == 1);
            let outcome = |it: &Comparison| [a, b, c, d]["abcd".find(&it.path.root).unwrap()];
            assert_eq!(condition.holds(&outcome), a || b && !(c || d));
        }
    }

    #[test]
    fn says_what_is_wrong_and_never_panics() {
        let problem = |text: &str| text.parse::<Condition>().unwrap_err().to_string();
        assert_eq!(problem("a = 1"), "write `==` to compare");
        assert_eq!(problem("(a > 1"), "expected `)` at the end");
        assert_eq!(problem("a > 5parsecs"), "`5parsecs` is neither a number nor a time such as 5ms");
        assert!(problem(&"(".repeat(100_000)).contains("more than"));
        let pieces: Vec<_> = r#"a 1 e . - > = ! ( ) [ ] * && || " ' \ str µ :: 0x"#.split(' ').collect();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let text: String = (0..random.usize(..9)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            assert!(text.parse::<Condition>().ok().is_none_or(|parsed| !parsed.comparisons().is_empty()));
        }
    }
}
