//! Compiles the agent and the probes as freestanding shared objects, which the library then includes.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const OPTIONS: [&str; 9] = [
    "panic=abort",
    "opt-level=2",
    "lto=fat",
    "codegen-units=1",
    // A thread that is stopped inside the agent has to be unwound.
    "force-unwind-tables=yes",
    "no-vectorize-loops",
    "no-vectorize-slp",
    "strip=symbols",
    "link-args=-nostdlib -Wl,-z,defs,-z,norelro,-z,notext,-Bsymbolic,--build-id=none",
];

fn main() {
    compile("agent", "lib.rs");
    compile("probes", "probes.rs");
}

/// Makes `name.so` from the crate root `root`, laid out by `name.ld`.
fn compile(name: &str, root: &str) {
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo does not set {name}"));
    let agent = PathBuf::from(variable("DEP_HOTFIX_AGENT_ROOT"));
    let (sources, script) = (agent.join("src"), agent.join(name).with_extension("ld"));
    println!("cargo::rerun-if-changed={}", sources.display());
    println!("cargo::rerun-if-changed={}", script.display());

    // Under `cargo clippy` the wrapper is clippy, which so gets to see the code for the target too.
    let wrapper = env::var_os("RUSTC_WORKSPACE_WRAPPER").filter(|wrapper| !wrapper.is_empty());
    let mut compiler = wrapper.into_iter().chain([variable("RUSTC")]);
    let status = Command::new(compiler.next().expect("there is a compiler"))
        .args(compiler)
        .args(["--edition=2024", "--crate-name=hotfix_agent", "--crate-type=cdylib", "--cfg=in_target"])
        .args(OPTIONS.iter().flat_map(|option| ["-C", option]))
        .arg(format!("-Clink-arg=-T{}", script.display()))
        .arg(format!("--remap-path-prefix={}=agent", agent.display()))
        .arg(sources.join(root))
        .arg("-o")
        .arg(PathBuf::from(variable("OUT_DIR")).join(name).with_extension("so"))
        .status();
    assert!(status.expect("cannot run rustc").success(), "the agent does not compile");
}
