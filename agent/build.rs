//! hotfix compiles these sources a second time, as the shared object that it carries.

fn main() {
    println!("cargo::metadata=root={}", std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets it"));
    println!("cargo::rerun-if-changed=build.rs");
}
