// Changes of Rust types. Each section is one case; tests/type_rules.rs gives the format.

//= refuse element-of-a-vec: Order price
struct Order { #[cfg(not(fix))] price: i64, #[cfg(fix)] price: f64 }
static ORDERS: std::sync::Mutex<Vec<Order>> = std::sync::Mutex::new(Vec::new());
#[inline(never)]
fn answer(x: i64) -> i64 { let mut orders = ORDERS.lock().unwrap(); orders.push(Order { price: x as _ }); orders[0].price as i64 }

//= refuse value-in-a-hash-map: Order count
#[derive(Default)]
#[repr(C)]
struct Order { #[cfg(fix)] count: i64, price: i64, #[cfg(not(fix))] count: i64 }
#[inline(never)]
fn total(orders: &std::collections::HashMap<i64, Order>) -> i64 { orders.values().map(|order| order.price).sum() }
#[inline(never)]
fn answer(_: i64) -> i64 { total(black_box(&Default::default())) }

//= refuse variant-inserted: State Connecting
enum State { Idle, #[cfg(fix)] Connecting, Open }
#[inline(never)]
fn is_open(state: &State) -> bool { matches!(state, State::Open) }
#[inline(never)]
fn answer(_: i64) -> i64 { is_open(black_box(&State::Open)).into() }

//= refuse variants-with-data-swapped: Reply Failed
enum Reply { #[cfg(fix)] Failed(i64), Done(i64), #[cfg(not(fix))] Failed(i64) }
#[inline(never)]
fn value(reply: &Reply) -> i64 { match reply { Reply::Done(x) => *x, Reply::Failed(x) => 7 * *x } }
#[inline(never)]
fn answer(x: i64) -> i64 { value(black_box(&Reply::Done(x))) }

//= refuse appended-variant-takes-the-niche: Option<case::State> None
enum State { Idle, Open, #[cfg(fix)] Closed }
#[inline(never)]
fn is_set(state: &Option<State>) -> bool { state.is_some() }
#[inline(never)]
fn answer(_: i64) -> i64 { is_set(black_box(&None)).into() }

//= refuse variant-appended: Reply Late
enum Reply { Done(i64), Failed(i64), #[cfg(fix)] Late(i64) }
#[inline(never)]
fn value(reply: &Reply) -> i64 { match reply { Reply::Done(x) => *x + FIX, _ => 0 } }
#[inline(never)]
fn answer(x: i64) -> i64 { value(black_box(&Reply::Done(x))) }

//= refuse plain-variant-appended: State Closed
enum State { Idle, Open, Busy, #[cfg(fix)] Closed }
#[inline(never)]
fn advance(state: &mut State) {
    #[cfg(not(fix))] { *state = State::Busy }
    #[cfg(fix)] { *state = State::Closed }
}
#[inline(never)]
fn answer(x: i64) -> i64 { let mut state = State::Idle; advance(black_box(&mut state)); state as i64 }

//= refuse variant-gains-payload: Entry Cached
enum Entry { Count(i64), Limit(i64), #[cfg(not(fix))] Empty, #[cfg(fix)] Cached(&'static i64) }
#[inline(never)]
fn value(entry: &Entry) -> i64 { match entry { Entry::Count(x) => *x, #[cfg(fix)] Entry::Cached(x) => **x, _ => 0 } }
#[inline(never)]
fn answer(x: i64) -> i64 { value(black_box(&Entry::Count(x))) }

//= refuse plain-enum-gains-payload: State
#[derive(Clone, Copy)]
enum State { Idle, #[cfg(not(fix))] Open, #[cfg(fix)] Open(bool) }
#[inline(never)]
fn is_idle(data: *const ()) -> bool { let state = unsafe { &*data.cast::<State>() }; matches!(black_box(state), State::Idle) }
#[inline(never)]
fn answer(x: i64) -> i64 { is_idle(black_box(&raw const x).cast()).into() }

//= refuse const-argument-changed: Account balance
struct Fixed<const DIGITS: u32>(i64);
struct Account { balance: Fixed<{ 2 + FIX as u32 }> }
#[inline(never)]
fn whole(account: &Account) -> i64 { account.balance.0 / 10i64.pow(2 + FIX as u32) }
#[inline(never)]
fn answer(x: i64) -> i64 { whole(black_box(&Account { balance: Fixed(x) })) }

//= refuse local-struct-copied-from-state: Totals
static mut SAVED: [u8; 16] = [0; 16];
#[inline(never)]
fn answer(x: i64) -> i64 {
    #[repr(C)]
    struct Totals { #[cfg(fix)] calls: i64, sum: i64, #[cfg(not(fix))] calls: i64 }
    let mut totals: Totals = unsafe { std::mem::transmute(SAVED) };
    (totals.sum, totals.calls) = (totals.sum + x, totals.calls + 1);
    let sum = black_box(&totals).sum;
    unsafe { SAVED = std::mem::transmute(totals) };
    sum
}

//= refuse payload-grows: Reply Done
enum Reply { Done(i32, #[cfg(fix)] i32), Failed(i64) }
#[inline(never)]
fn value(reply: &Reply) -> i64 { match reply { Reply::Done(x, ..) => *x as i64 + FIX, Reply::Failed(x) => *x } }
#[inline(never)]
fn answer(x: i64) -> i64 { value(black_box(&Reply::Failed(x))) }

//= refuse parameter-widened: scale i32
#[cfg(not(fix))] type Count = i32;
#[cfg(fix)] type Count = i64;
#[inline(never)]
fn scale(x: Count) -> i64 { x as i64 * 3 }
#[inline(never)]
fn answer(x: i64) -> i64 { black_box(scale as fn(Count) -> i64)(x as Count) }

//= refuse boxed-closure-captures-more: captures closure_env
#[inline(never)]
fn make(a: i64, b: i64) -> Box<dyn Fn(i64) -> i64> {
    #[cfg(not(fix))] return Box::new(move |x| x * a);
    #[cfg(fix)] return Box::new(move |x| x * a + b);
}
#[inline(never)]
fn answer(x: i64) -> i64 { black_box(make(x, black_box(2)))(3) }

//= refuse closure-inside-a-boxed-one: captures
//: flags -C opt-level=0
fn make(a: i64, b: i64) -> Box<dyn Fn(i64) -> i64> {
    #[cfg(not(fix))] let inner = move |x: i64| a * x + b;
    #[cfg(fix)] let inner = move |x: i64| b + a * x;
    Box::new(move |x| inner(x))
}
fn answer(x: i64) -> i64 { make(x, 2)(3) }

//= refuse returned-closure-captures-more: captures closure_env
//: flags -C opt-level=0
fn make(a: i64, b: i64) -> impl Fn(i64) -> i64 {
    #[cfg(not(fix))] return move |x| x * a;
    #[cfg(fix)] return move |x| x * a + b;
}
fn answer(x: i64) -> i64 { make(x, 2)(3) }

//= refuse future-keeps-more-across-await: async_fn_env suspended
use std::{future::Future, pin::Pin, task::{Context, Waker}};
async fn work(x: i64) -> i64 {
    #[cfg(fix)] let before = black_box(x);
    std::future::pending::<()>().await;
    #[cfg(fix)] let x = x + before;
    x
}
#[inline(never)]
fn answer(x: i64) -> i64 {
    let mut task: Pin<Box<dyn Future<Output = i64>>> = black_box(Box::pin(work(x)));
    task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready().into()
}

//= refuse trait-methods-reordered: Shape
trait Shape { #[cfg(fix)] fn sides(&self) -> i64; fn area(&self) -> i64; #[cfg(not(fix))] fn sides(&self) -> i64; }
struct Square(i64);
impl Shape for Square { fn area(&self) -> i64 { self.0 * self.0 } fn sides(&self) -> i64 { 4 } }
#[inline(never)]
fn measure(shape: &dyn Shape) -> i64 { shape.area() * 10 + shape.sides() }
#[inline(never)]
fn answer(x: i64) -> i64 { measure(black_box(&Square(x))) }

//= refuse trait-methods-renamed: Shape corners
#[cfg(not(fix))] trait Shape { fn area(&self) -> i64; fn sides(&self) -> i64; }
#[cfg(fix)] trait Shape { fn corners(&self) -> i64; fn surface(&self) -> i64; }
struct Square(i64);
#[cfg(not(fix))] impl Shape for Square { fn area(&self) -> i64 { self.0 * self.0 } fn sides(&self) -> i64 { 4 } }
#[cfg(fix)] impl Shape for Square { fn surface(&self) -> i64 { self.0 * self.0 } fn corners(&self) -> i64 { 4 } }
#[inline(never)]
fn measure(shape: &dyn Shape) -> i64 {
    #[cfg(not(fix))] return shape.area();
    #[cfg(fix)] return shape.surface();
}
#[inline(never)]
fn answer(x: i64) -> i64 { measure(black_box(&Square(x))) }

//= refuse trait-method-renamed-in-place: Shape surface
trait Shape { #[cfg(not(fix))] fn area(&self) -> i64; #[cfg(fix)] fn surface(&self) -> i64; }
struct Square(i64);
#[cfg(not(fix))] impl Shape for Square { fn area(&self) -> i64 { self.0 * self.0 } }
#[cfg(fix)] impl Shape for Square { fn surface(&self) -> i64 { 6 * self.0 * self.0 } }
#[inline(never)]
fn measure(shape: &dyn Shape) -> i64 {
    #[cfg(not(fix))] return shape.area();
    #[cfg(fix)] return shape.surface();
}
#[inline(never)]
fn answer(x: i64) -> i64 { measure(black_box(&Square(x))) }

//= refuse trait-object-of-another-trait: Scene shape
trait Shape { fn area(&self) -> i64; }
trait Solid { fn volume(&self) -> i64; }
impl Shape for i64 { fn area(&self) -> i64 { self * self } }
impl Solid for i64 { fn volume(&self) -> i64 { self * self * self } }
struct Scene<'a> { #[cfg(not(fix))] shape: &'a dyn Shape, #[cfg(fix)] shape: &'a dyn Solid }
#[inline(never)]
fn measure(scene: &Scene) -> i64 {
    #[cfg(not(fix))] return scene.shape.area();
    #[cfg(fix)] return scene.shape.volume();
}
#[inline(never)]
fn answer(x: i64) -> i64 { measure(black_box(&Scene { shape: &x })) }

//= refuse part-with-a-wrong-copy: Order discount
//: forms part
#[repr(C)]
pub struct Order { #[cfg(fix)] discount: i64, price: i64 }
#[no_mangle]
#[inline(never)]
pub extern "C" fn cost(order: &Order) -> i64 { black_box(order).price + FIX }
fn answer(_: i64) -> i64 { cost(black_box(unsafe { &std::mem::zeroed() })) }

//= refuse module-named-like-a-function: Tally
mod count { #[repr(C)] pub struct Tally { #[cfg(fix)] pub odd: i32, pub even: i32, #[cfg(not(fix))] pub odd: i32 } }
#[inline(never)]
fn even(tally: &count::Tally) -> i64 { tally.even.into() }
#[inline(never)]
fn count(x: i64) -> i64 { let tally = count::Tally { odd: 0, even: x as i32 }; even(black_box(&tally)) }
#[inline(never)]
fn answer(x: i64) -> i64 { count(x) + even(black_box(unsafe { &std::mem::zeroed() })) }

//= refuse thread-captures-more: captures
#[inline(never)]
fn answer(x: i64) -> i64 {
    let bias = black_box(2);
    #[cfg(not(fix))] return std::thread::spawn(move || x).join().unwrap();
    #[cfg(fix)] return std::thread::spawn(move || x + bias).join().unwrap();
}

//= accept closure-within-a-call
#[inline(never)]
fn answer(x: i64) -> i64 {
    let (mut values, bias) = (black_box(vec![3, 1, x]), black_box(2));
    #[cfg(not(fix))] values.sort_by_key(|value| value ^ x);
    #[cfg(fix)] values.sort_by_key(|value| (value ^ x) % bias);
    values[0]
}

//= accept closure-inserted-unoptimised
//: flags -C opt-level=0
fn answer(x: i64) -> i64 {
    let values = vec![3, 1, x].into_iter();
    #[cfg(fix)] let values = values.filter(|value| *value > 1);
    values.map(|value| value * x).sum()
}

//= accept struct-private-to-a-call
#[inline(never)]
fn answer(x: i64) -> i64 {
    #[derive(Default)]
    struct Tally { #[cfg(fix)] odd: i64, even: i64 }
    let mut tally = black_box(Tally::default());
    tally.even += x;
    black_box(&mut tally);
    tally.even + FIX
}

//= accept variant-appended-within-a-call
#[inline(never)]
fn answer(x: i64) -> i64 {
    enum Step { Add(i64), Stop, #[cfg(fix)] Double(i64) }
    let step = black_box(if x > 0 { Step::Add(x) } else { Step::Stop });
    match step { Step::Add(x) => x + FIX, _ => 0 }
}

//= accept variant-renamed
enum Reply { Done(i64), #[cfg(not(fix))] Late, #[cfg(fix)] TimedOut }
#[inline(never)]
fn value(reply: &Reply) -> i64 { match reply { Reply::Done(x) => *x + FIX, _ => 0 } }
#[inline(never)]
fn answer(x: i64) -> i64 { value(black_box(&Reply::Done(x))) }

//= accept stored-type-ids-of-the-same-crate
use std::any::{Any, TypeId};
struct Price;
#[inline(never)]
fn has_price(value: &(TypeId, &dyn Any)) -> i64 { (value.0 == TypeId::of::<Price>() && value.1.is::<Price>()) as i64 + FIX }
#[inline(never)]
fn answer(_: i64) -> i64 { has_price(black_box(&(TypeId::of::<Price>(), &Price))) }

//= accept future-with-the-same-state
use std::{future::Future, pin::Pin, task::{Context, Waker}};
async fn work(x: i64) -> i64 { std::future::ready(()).await; x + FIX }
#[inline(never)]
fn answer(x: i64) -> i64 {
    let mut task: Pin<Box<dyn Future<Output = i64>>> = black_box(Box::pin(work(x)));
    task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready().into()
}

//= accept the-standard-library
use std::{collections::{BTreeMap, HashMap}, sync::{Arc, Mutex}};
#[derive(Default)]
struct Server { names: HashMap<String, Arc<Mutex<Vec<u128>>>>, rows: BTreeMap<i64, Option<Box<dyn Fn() -> i64>>> }
#[inline(never)]
fn handle(server: &mut Server, x: i64) -> std::io::Result<i64> {
    server.names.entry(x.to_string()).or_default().lock().unwrap().push(1);
    #[cfg(fix)] let x = server.names.keys().map(|name| name.len() as i64).collect::<std::collections::BTreeSet<_>>().len() as i64;
    Ok(server.rows.entry(x).or_default().as_ref().map_or(0, |row| row()))
}
#[inline(never)]
fn answer(x: i64) -> i64 { handle(black_box(&mut Server::default()), x).unwrap_or(0) }
