"""Every command, on a small target."""

import json
import shutil
import tempfile
import time
from pathlib import Path

from . import peers
from .measure import Bench, Figures, Target

# Each runs until it has its first result.
PROBES = {
    "watch": ["work", "-n", "1"],
    "trace": ["work", "-n", "1"],
    "stack": [],
    "monitor": ["work", "--for", "1ms"],
    "get": ["work_bias"],
    "symbols": ["work"],
    "top": ["-n", "1", "--interval", "1ms"],
}


def until_step(target: Target, step: int, began: float) -> Figures:
    """The time until the target runs the code whose work(0) is `step`."""
    while int(target.ask("gap").split()[1]) != step:
        if time.perf_counter() - began > 30:
            raise TimeoutError(f"work(0) does not become {step}")
        time.sleep(0.001)
    return {"ms": (time.perf_counter() - began) * 1e3}


def patching(bench: Bench, target: Target) -> dict[str, Figures]:
    on = ["--pid", target.pid]
    rows = {
        "true": bench.time("true"),
        "--version": bench.hotfix("--version"),
        "list": bench.hotfix("list", bench.folder),
        "check": bench.hotfix("check", "stall", "patch.so"),
        "build": bench.hotfix("build", "stall", "patch.so", "-o", "built.so"),
        "attach": bench.hotfix("attach", *on, "patch.so"),
        "status": bench.hotfix("status", *on),
        "detach": bench.hotfix("detach", *on),
        "attach built": bench.hotfix("attach", *on, "built.so"),
    }
    bench.hotfix("detach", *on)
    followed = Path(shutil.copy(bench.folder / "patch.so", bench.folder / "followed.so"))
    with bench.target(bench.binary, "dev", "--json", *on, followed) as dev:
        began = time.perf_counter()
        shutil.copy(bench.folder / "patch3.so", followed)
        rows["dev"] = until_step(target, 3, began)
        assert json.loads(dev.read())["result"] == "updated"
    bench.hotfix("detach", *on)
    return rows


def deploying(bench: Bench) -> dict[str, Figures]:
    store = ["--store", tempfile.mkdtemp(dir=bench.folder)]
    return {
        "deploy": bench.hotfix("deploy", *store, "built.so"),
        "fleet": bench.hotfix("fleet", *store),
        "undeploy": bench.hotfix("undeploy", *store, "built.so"),
    }


def run(bench: Bench) -> None:
    """every command on a small target; for dev, from the write until the patch is in force"""
    peers.build(bench)
    bench.shell("cc -g -O2 -shared -fPIC -DSTEP=3 work.c -o patch3.so")

    def trial() -> dict[str, Figures]:
        with bench.target(bench.folder / "stall", 16) as target:
            rows = patching(bench, target)
            bench.hotfix("attach", "--pid", target.pid, "patch.so")
            rows |= {name: bench.hotfix(name, "--pid", target.pid, *words) for name, words in PROBES.items()}
            rows["symfiles"] = bench.hotfix("symfiles", "--pid", target.pid, f"symbols-{target.pid}")
        rows["without run"] = bench.time("./stall")
        rows["run"] = bench.hotfix("run", "built.so", "--", "./stall")
        return rows | deploying(bench)

    bench.show("16 threads", bench.medians(trial))
