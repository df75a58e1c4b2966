"""Jobs that grow tenfold, to show that time and memory grow no faster."""

import resource
from contextlib import ExitStack
from functools import partial

from . import peers
from .measure import Bench, Figures, Target

SERVE = """
int main(void)
{
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    int index;
    for (puts("ready"); !fflush(stdout) && scanf("%d", &index) == 1;)
        printf("%ld\\n", table[index](&(struct record){0}));
}
"""


def function(index: int, step: int) -> str:
    return f"long f{index}(struct record *r) {{ r->total += r->count++ * {index + 2}; return r->total + {step}; }}\n"


def write(bench: Bench, name: str, body: str) -> None:
    prelude = "#include <stdio.h>\n#include <sys/prctl.h>\nstruct record { long count, total; };\n"
    (bench.folder / name).write_text(prelude + body)


def build_program(bench: Bench, name: str, count: int, step: int) -> None:
    """A target of `count` functions, each of which answers `step`."""
    table = f"long (*table[])(struct record *) = {{{', '.join(f'f{index}' for index in range(count))}}};\n"
    write(bench, "many.c", "".join(function(index, step) for index in range(count)) + table + SERVE)
    bench.shell(f"cc -g -O2 many.c -o {name}")


def functions(bench: Bench) -> None:
    """one patch of 10 to 1,000 functions"""

    def trial(count: int) -> dict[str, Figures]:
        with bench.target("./old") as target:
            rows = {
                "check": bench.weigh("check", "old", "new"),
                "build": bench.weigh("build", "old", "new", "-o", "built.so"),
                "attach": bench.weigh("attach", "--pid", target.pid, "new"),
                "status": bench.weigh("status", "--pid", target.pid),
            }
            target.expect(count - 1, 2)
            rows["detach"] = bench.weigh("detach", "--pid", target.pid)
            target.expect(count - 1, 1)
            return rows

    for count in 10, 100, 1000:
        build_program(bench, "old", count, 1)
        build_program(bench, "new", count, 2)
        bench.show(f"{count} functions", bench.medians(partial(trial, count)))


def threads(bench: Bench) -> None:
    """a target of 40 to 4,000 threads"""

    def trial(count: int) -> dict[str, Figures]:
        with bench.target("./stall", count) as target:
            rows = {"attach": bench.weigh("attach", "--pid", target.pid, "patch.so")}
            return rows | {name: bench.weigh(name, "--pid", target.pid) for name in ("status", "stack", "detach")}

    peers.build(bench)
    for count in 40, 400, 4000:
        bench.show(f"{count} threads", bench.medians(partial(trial, count)))


def stacked(bench: Bench) -> None:
    """1 to 100 patches in one process: the last attach, and the detach of all"""

    def trial(count: int) -> dict[str, Figures]:
        with bench.target("./old") as target:
            attaches = [bench.weigh("attach", "--pid", target.pid, f"patch{index}.so") for index in range(count)]
            for index in 0, count - 1:
                target.expect(index, 2)
            rows = {name: bench.weigh(name, "--pid", target.pid) for name in ("status", "detach")}
            target.expect(0, 1)
            return {"attach": attaches[-1]} | rows

    most = 100
    build_program(bench, "old", most, 1)
    for index in range(most):
        write(bench, "part.c", function(index, 2))
        bench.shell(f"cc -g -O2 -shared -fPIC part.c -o patch{index}.so")
    for count in 1, 10, most:
        bench.show(f"{count} patches", bench.medians(partial(trial, count)))


def processes(bench: Bench) -> None:
    """20 to 2,000 processes: list beside ps, and one patch for all"""
    # The name keeps --match to the processes that are started here.
    name = bench.folder.name
    everyone = ["--match", f"^./{name}$", "--all"]

    def trial(last: Target) -> dict[str, Figures]:
        rows = {"ps": bench.time("ps", "-eo", "pid,user,nlwp,args"), "list": bench.hotfix("list")}
        rows["list"]["x ps"] = rows["list"]["ms"] / rows["ps"]["ms"]
        rows["attach --all"] = bench.weigh("attach", *everyone, "new")
        last.expect(0, 2)
        rows["list patched"] = bench.weigh("list")
        rows["detach --all"] = bench.weigh("detach", *everyone)
        last.expect(0, 1)
        return rows

    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    build_program(bench, name, 1, 1)
    build_program(bench, "new", 1, 2)
    for count in 20, 200, 2000:
        with ExitStack() as running:
            targets = [running.enter_context(bench.target(f"./{name}")) for _ in range(count)]
            bench.show(f"{count} processes", bench.medians(partial(trial, targets[-1])))
