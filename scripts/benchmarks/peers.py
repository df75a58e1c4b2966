"""What a change costs the target, measured from inside it."""

import importlib.util
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from .measure import Bench, Figures, Target, cores, median

FRIDA_ATTACH = """
import frida, sys
script = frida.attach(int(sys.argv[1])).create_script(f'''
    Interceptor.replaceFast(Process.mainModule.getSymbolByName("work"),
                            Module.load("{sys.argv[2]}").getExportByName("work"));
    Interceptor.flush();''')
script.load()
script.eternalize()
"""
PID = object()


@dataclass
class Tool:
    attach: list[object]
    # What work(0) returns after it.
    step: int
    detach: list[object] | None = None


def build(bench: Bench) -> None:
    """Leaves the target `stall`, and `patch.so`, which changes work(0) from 1 to 2."""
    script = "cc -g -O2 -pthread stall.c work.c -o stall && cc -g -O2 -shared -fPIC -DSTEP=2 work.c -o patch.so"
    bench.shell(script, "stall.c", "work.c")


def resident_kib(target: Target) -> int:
    return int(Path(f"/proc/{target.pid}/smaps_rollup").read_text().split("Rss:")[1].split()[0])


def change(bench: Bench, target: Target, command: list[object], step: int) -> tuple[float, float]:
    """The command's time in milliseconds, and the longest that a request waited meanwhile in microseconds."""
    time.sleep(0.03)
    target.ask("gap")
    wall = bench.time("taskset", "-c", cores()[-1], *(target.pid if word is PID else word for word in command))
    time.sleep(0.01)
    gap, seen = map(int, target.ask("gap").split())
    if seen != step:
        sys.exit(f"after {command[:2]}, work(0) is {seen}, not {step}")
    return wall["ms"], gap / 1e3


def trial(bench: Bench, workers: int, tool: Tool) -> Figures | None:
    """None if the tool failed or the target died."""
    try:
        with bench.target("taskset", "-c", cores()[0], "./stall", workers) as target:
            call, resident = float(target.ask("calls")), resident_kib(target)
            row = dict(zip(("ms", "stall us"), change(bench, target, tool.attach, tool.step)))
            row |= {"call +ns": float(target.ask("calls")) - call, "RSS +KiB": resident_kib(target) - resident}
            if tool.detach:
                row |= zip(("detach ms", "detach stall us"), change(bench, target, tool.detach, 1))
            return row
    except (ChildProcessError, subprocess.CalledProcessError, BrokenPipeError):
        return None


def run(bench: Bench) -> None:
    """attach and its stall, beside the least stop-the-world patcher (floor.c) and Frida, if Python has it

    The target runs on one core and the tool on another. `idle` runs no tool: its stall is the machine's noise.
    """
    build(bench)
    bench.shell("cc -O2 floor.c -o floor", "floor.c")
    patch = bench.folder / "patch.so"
    tools = {"idle": Tool(["true"], 1), "floor": Tool(["./floor", PID], 1)}
    if importlib.util.find_spec("frida"):
        tools["frida"] = Tool([sys.executable, "-c", FRIDA_ATTACH, PID, patch], 2)
    tools["hotfix"] = Tool([bench.binary, "attach", "--pid", PID, patch], 2, [bench.binary, "detach", "--pid", PID])
    for workers in 0, 16, 256, 1024:
        trials = [{name: trial(bench, workers, tool) for name, tool in tools.items()} for _ in range(bench.trials)]
        good = {name: [row for one in trials if (row := one[name])] for name in tools}
        rows = {
            name: {"failed": len(trials) - len(rows)} | (median(rows) if rows else {}) for name, rows in good.items()
        }
        for peer, key in ("floor", "ms"), ("frida", "stall us"):
            if good["hotfix"] and good.get(peer):
                rows["hotfix"][f"x {peer}'s {key}"] = rows["hotfix"][key] / rows[peer][key]
        bench.show(f"{workers} workers", rows)
