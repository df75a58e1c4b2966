use std::hint::black_box;

#[derive(Clone, Copy, Debug)]
pub struct Point {
    x: i32,
    y: f64,
}

#[derive(Debug)]
pub enum Shape {
    Dot,
    Circle { radius: u32 },
    Label(String),
}

pub static LIMITS: [Option<u16>; 2] = [Some(3), None];

#[inline(never)]
pub fn text(name: &str, owned: String, sizes: &[u16], list: &Vec<String>, letter: char, flag: bool) -> String {
    black_box((name, &owned, sizes, list, letter, flag));
    owned + name
}

#[inline(never)]
pub fn options(some: Option<u32>, none: Option<&str>, word: Option<&str>, point: Point, shape: &Shape) -> Option<usize> {
    black_box((some, none, word, point, shape));
    word?.find('r')
}

#[inline(never)]
pub fn halve(n: i32) -> Result<(i32, f32), String> {
    assert!(n != -1, "negative");
    if n % 2 == 0 { Ok((n / 2, 0.5)) } else { Err(format!("{n} is odd")) }
}

#[inline(never)]
pub fn pair(n: i32) -> (u8, f64) {
    black_box((n as u8, 1.5))
}

#[inline(never)]
pub fn packed(n: i32) -> [u16; 3] {
    black_box([n as u16, 2, 3])
}

#[inline(never)]
pub fn triple(n: i32) -> (i32, i32, i32) {
    black_box((n, 2, 3))
}

#[inline(never)]
fn constant(unused: u64, n: i32) -> u64 {
    let _ = unused;
    black_box(n);
    42
}

fn main() {
    std::panic::set_hook(Box::new(|_| ()));
    println!("ready");
    for line in std::io::stdin().lines() {
        let n: i32 = line.unwrap().parse().unwrap();
        let b = black_box::<&str>;
        let list = vec!["p".to_string()];
        black_box(text(b("née"), "own".into(), black_box(&[1, 2]), black_box(&list), black_box('修'), black_box(true)));
        for shape in [Shape::Dot, Shape::Circle { radius: 2 }, Shape::Label("tag".into())] {
            let (some, none, word, point) = black_box((Some(7), None, Some("word"), Point { x: -1, y: 2.5 }));
            black_box(options(some, none, word, point, black_box(&shape)));
        }
        black_box((pair(n), packed(n), triple(n), constant((n + 5) as u64, n), &LIMITS));
        println!("{:?}", std::panic::catch_unwind(|| halve(n)).ok());
    }
}
