"""What probes cost the target."""

import importlib.util
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from . import peers
from .measure import Bench, Figures, cores

# As little as a hook can do that counts calls and adds up their results. It stays until its input ends.
FRIDA_HOOK = """
import frida, sys
script = frida.attach(int(sys.argv[-1])).create_script('''
    const totals = Memory.alloc(16);
    const hook = new CModule(`
        #include <gum/guminterceptor.h>
        extern guint64 totals[2];
        void onEnter(GumInvocationContext *call) { totals[0]++; }
        void onLeave(GumInvocationContext *call) { totals[1] += (gsize) gum_invocation_context_get_return_value(call); }
    `, { totals });
    Interceptor.attach(Process.mainModule.getSymbolByName("work"), hook);
    Interceptor.flush();''')
script.load()
print("probing", file=sys.stderr, flush=True)
sys.stdin.read()
"""
REQUESTS = 100_000


@contextmanager
def probing(command: list[object], pid: int) -> Iterator[None]:
    """Keeps a command's probes in a process. The command runs on the last core."""
    words = list(map(str, ["taskset", "-c", cores()[-1], *command, "--pid", pid]))
    pipe = subprocess.PIPE
    with subprocess.Popen(words, text=True, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe) as process:
        assert process.stderr
        if not any("probing" in line for line in process.stderr):
            sys.exit(f"{words} put no probe in")
        try:
            yield
        finally:
            process.terminate()
            if "silence" in process.communicate()[1]:
                sys.exit(f"{words} was held up for so long that its probe fell silent")


def calls(bench: Bench) -> None:
    """a call under each kind of probe, beside a hook in Frida's CModule, if Python has Frida

    With one thread calling, and with two at once.
    """
    peers.build(bench)
    watch: list[object] = [bench.binary, "watch", "work"]
    tools: dict[str, list[object]] = {
        "none": [],
        "monitor": [bench.binary, "monitor", "work"],
        "watch": [*watch, "--rate", 0],
        "filtered out": [*watch, "--when", "x == -1"],
        "over budget": [*watch, "--rate", 1],
    }
    if importlib.util.find_spec("frida"):
        tools["frida"] = [sys.executable, "-c", FRIDA_HOOK]

    def cost(command: list[object], target_cores: list[int]) -> Figures:
        with (
            bench.target("taskset", "-c", ",".join(map(str, target_cores)), "./stall", 0) as target,
            probing(command, target.pid) if command else nullcontext(),
        ):
            return {"ns": float(target.ask("calls"))}

    def trial(target_cores: list[int]) -> dict[str, Figures]:
        return {name: cost(tool, target_cores) for name, tool in tools.items()}

    # stall's own client calls all the time, so on two cores it runs beside the thread that is timed.
    for case, count in ("one core", 1), ("two cores", 2):
        rows = bench.medians(partial(trial, cores()[:count]))
        if peer := rows.get("frida"):
            rows = {name: row | {"x frida's": row["ns"] / peer["ns"]} for name, row in rows.items()}
        bench.show(case, rows)


def redis(bench: Bench) -> None:
    """redis-benchmark with `monitor processCommand`, if redis-server and redis-benchmark are on the PATH"""
    if not (shutil.which("redis-server") and shutil.which("redis-benchmark")):
        print("redis: not timed, since redis-server or redis-benchmark is missing", file=sys.stderr)
        return
    socket = bench.folder / "socket"
    start = f"exec taskset -c {cores()[0]} redis-server --port 0 --unixsocket {socket} --save '' --loglevel warning"
    with bench.target(
        "sh", "-c", f"(until [ -S {socket} ]; do sleep 0.05; done; echo ready) & {start} >/dev/null"
    ) as server:

        def load(pipeline: int) -> Figures:
            requests, before = REQUESTS * pipeline, processor_ns(server.pid)
            options = f"-s {socket} -t set -n {requests} -P {pipeline} --csv".split()
            table = subprocess.check_output(["taskset", "-c", str(cores()[-1]), "redis-benchmark", *options], text=True)
            rate = float(json.loads(table.splitlines()[-1].split(",")[1]))
            return {"requests/s": rate, "CPU ns each": (processor_ns(server.pid) - before) / requests}

        def trial(pipeline: int) -> dict[str, Figures]:
            plain = load(pipeline)
            with probing([bench.binary, "monitor", "processCommand"], server.pid):
                probed = load(pipeline)
            return {"none": plain, "monitor": probed | {"% kept": 100 * probed["requests/s"] / plain["requests/s"]}}

        for pipeline in 1, 16:
            bench.show(f"pipeline of {pipeline}", bench.medians(partial(trial, pipeline)))


def processor_ns(pid: int) -> int:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])
