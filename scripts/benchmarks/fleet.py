"""The daemon and its store. Daemons patch only a build and a command line that are made up for the run."""

import base64
import json
import resource
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .measure import Bench, Figures, Target

IDLE_SECONDS = 60


def prepare(bench: Bench) -> tuple[str, list[str]]:
    """Builds the target and its patch. Returns the target's marker, and the words that deploy to it."""
    marker = uuid.uuid4().hex
    compiler = f"cc -g -O2 -Wl,--build-id=0x{marker} restart.c"
    bench.shell(f"{compiler} -DFIX=0 -o old && {compiler} -DFIX=1 -shared -fPIC -o new.so", "restart.c")
    bench.hotfix("build", "old", "new.so", "--only", "version", "-o", f"{marker}.so")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return marker, ["deploy", f"{marker}.so", "--match", marker, "--wait"]


@contextmanager
def background(bench: Bench, *command: object) -> Iterator[int]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), cwd=bench.folder, stdout=quiet, stderr=quiet) as process:
        try:
            yield process.pid
        finally:
            process.kill()


def idle(*pids: int) -> list[Figures]:
    """Processor time, to the nanosecond, and resident memory, while nothing changes."""

    def busy(pid: int) -> int:
        return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))

    def resident(pid: int) -> float:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() / 2**20

    time.sleep(1)
    before = [busy(pid) for pid in pids]
    time.sleep(IDLE_SECONDS)
    shares = [(busy(pid) - start) / IDLE_SECONDS / 1e9 for pid, start in zip(pids, before, strict=True)]
    return [{"‰ of a core": share * 1e3, "MiB": resident(pid)} for pid, share in zip(pids, shares, strict=True)]


def daemon(bench: Bench) -> None:
    """restarts, 500 processes, and an idle daemon (as root, or only scans find new processes)"""
    marker, deploy = prepare(bench)
    store = ["--store", "store"]

    def converge() -> dict[str, Figures]:
        with ExitStack() as stack:
            targets = [stack.enter_context(bench.target("./old", marker)) for _ in range(500)]
            rows = {}
            for words, version in (deploy, 1), (["undeploy", f"{marker}.so", "--wait"], 0):
                rows[f"{words[0]} --wait"] = bench.hotfix(*words, *store)
                for target in targets:
                    target.expect(0, version)
            return rows

    def restart(target: Target) -> dict[str, Figures]:
        time.sleep(0.05)
        return {"exec to patched": {"ms": int(target.ask(1)) / 1e3}}

    with background(bench, bench.binary, "daemon", *store) as pid, ExitStack() as stack:
        target = stack.enter_context(bench.target("./old", marker))
        bench.hotfix(*deploy, *store)
        bench.show("1 process", bench.medians(lambda: restart(target)) | {"idle daemon": idle(pid)[0]})
        bench.hotfix("undeploy", f"{marker}.so", "--wait", *store)
        bench.show("500 processes", bench.medians(converge))
        for _ in range(500):
            stack.enter_context(bench.target("./old", marker))
        bench.hotfix(*deploy, *store)
        bench.show("500 processes", {"idle daemon": idle(pid)[0]})


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def add_reports(address: str, report: bytes, count: int) -> None:
    """Writes the reports of nodes that are not there."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for first in range(0, count, 100):
        keys = (f"/hotfix/reports/absent-{index}".encode() for index in range(first, min(first + 100, count)))
        puts = [{"key": base64.b64encode(key).decode(), "value": base64.b64encode(report).decode()} for key in keys]
        body = json.dumps({"success": [{"request_put": put} for put in puts]})
        opener.open(f"http://{address}/v3/kv/txn", body.encode()).close()


def etcd(bench: Bench) -> None:
    """100 daemons on one etcd member, then the reports of 10,000 nodes"""
    if not shutil.which("etcd") or not shutil.which("etcdctl"):
        print("etcd: not measured, for want of etcd and etcdctl")
        return
    _, deploy = prepare(bench)
    address, nodes = free_address(), 100
    store = ["--store", f"etcd://{address}"]
    urls = [f"--{flag}-client-urls=http://{address}" for flag in ("listen", "advertise")]
    bench.shell("ssh-keygen -q -N '' -t ed25519 -f key && chmod go-w key.pub")
    with ExitStack() as stack:
        server = stack.enter_context(background(bench, "etcd", *urls, f"--listen-peer-urls=http://{free_address()}"))
        time.sleep(3)
        bench.show("no nodes", {"idle etcd": idle(server)[0]})
        for node in range(nodes):
            words = ["daemon", *store, "--trust", "key.pub", "--node", node, "--state", f"state{node}"]
            last = stack.enter_context(background(bench, bench.binary, *words))
        time.sleep(3)
        rows = bench.medians(lambda: {"deploy --wait": bench.hotfix(*deploy, *store, "--key", "key", "--force")})
        bench.show(f"{nodes} nodes", rows | dict(zip(["idle etcd", "idle daemon"], idle(server, last), strict=True)))
        get = ["etcdctl", f"--endpoints={address}", "get", "/hotfix/reports/0", "--print-value-only"]
        report = subprocess.check_output(get).strip()
        add_reports(address, report, 10_000 - nodes)
        rows = bench.medians(lambda: {"fleet": bench.hotfix("fleet", *store)})
        bench.show("10,000 reports", rows | {"one report": {"bytes": len(report)}})
