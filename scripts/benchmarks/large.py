"""A large cargo project as the target."""

import shutil
import subprocess
from pathlib import Path

from .measure import HERE, ROOT, Bench, Figures

MANIFEST = """\
[package]
name = "large"
version = "0.1.0"
edition = "2021"

[dependencies]
wasmtime = "=48.0.12"
wasmtime-wasi = "=48.0.12"

[workspace]
"""


def build() -> Path:
    """Leaves old/large and new/large in a folder under target/, and keeps them for the next run."""
    project = ROOT / "target/bench-large"
    if not (project / "new/large").exists():
        (project / "src").mkdir(parents=True, exist_ok=True)
        (project / "Cargo.toml").write_text(MANIFEST)
        for version, step in ("old", 1), ("new", 2):
            source = (HERE / "large.rs").read_text().replace("STEP: i64 = 1", f"STEP: i64 = {step}")
            (project / "src/main.rs").write_text(source)
            subprocess.run(["cargo", "build", "--target-dir", "build"], cwd=project, check=True)
            (project / version).mkdir(exist_ok=True)
            shutil.copy(project / "build/debug/large", project / version)
    return project


def dwarf_megabytes(binary: Path) -> int:
    sections = subprocess.run(["size", "-A", binary], check=True, text=True, stdout=subprocess.PIPE).stdout
    return sum(int(line.split()[1]) for line in sections.splitlines() if line.startswith(".debug_")) // 10**6


def run(bench: Bench) -> None:
    """a one-function fix to a debug build of Wasmtime, which the first run downloads and builds"""
    project = build()
    old, new = project / "old/large", project / "new/large"

    def trial() -> dict[str, Figures]:
        rows = {"check": bench.weigh("check", old, new), "build": bench.weigh("build", old, new, "-o", "built.so")}
        for name, patch in ("attach", new), ("attach built", "built.so"):
            with bench.target(old) as target:
                rows[name] = bench.weigh("attach", "--pid", target.pid, patch)
                target.expect(0, 2)
                rows["detach"] = bench.weigh("detach", "--pid", target.pid)
                target.expect(0, 1)
        return rows

    bench.show(f"{dwarf_megabytes(old)} MB of DWARF", bench.medians(trial))
