//! A service on top of a large dependency, as the target with much DWARF: it runs each line's number through a
//! WebAssembly module. The benchmark changes `STEP`, builds it again, and attaches the result.

use wasmtime::{Engine, Instance, Module, Store};

const STEP: i64 = 1;

#[inline(never)]
fn work(x: i64) -> i64 {
    x + STEP
}

fn main() -> wasmtime::Result<()> {
    let engine = Engine::default();
    let module = Module::new(&engine, r#"(module (func (export "same") (param i64) (result i64) local.get 0))"#)?;
    let mut store = Store::new(&engine, ());
    let same = Instance::new(&mut store, &module, &[])?.get_typed_func::<i64, i64>(&mut store, "same")?;
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", work(same.call(&mut store, line?.parse()?)?));
    }
    Ok(())
}
