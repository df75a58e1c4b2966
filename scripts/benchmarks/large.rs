//! A service on top of a large dependency, as the target with much DWARF: it runs each line's number through a
//! WebAssembly module. The benchmark changes `STEP`, builds it again, and attaches the result.

use wasmtime::{Engine, Linker, Module, Store};
use wasmtime_wasi::{p1, WasiCtx};

const STEP: i64 = 1;

#[inline(never)]
fn work(x: i64) -> i64 {
    x + STEP
}

fn main() -> wasmtime::Result<()> {
    let engine = Engine::default();
    let module = Module::new(&engine, r#"(module (func (export "same") (param i64) (result i64) local.get 0))"#)?;
    let mut linker = Linker::new(&engine);
    p1::add_to_linker_sync(&mut linker, |wasi| wasi)?;
    let mut store = Store::new(&engine, WasiCtx::builder().build_p1());
    let same = linker.instantiate(&mut store, &module)?.get_typed_func::<i64, i64>(&mut store, "same")?;
    println!("ready");
    for line in std::io::stdin().lines() {
        println!("{}", work(same.call(&mut store, line?.parse()?)?));
    }
    Ok(())
}
