"""Starts targets, times commands and prints rows."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent

Figures = dict[str, float]


class Target:
    """A process that announces `ready`, then answers each line with one line."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout
        self.pid, self.questions, self.answers = process.pid, process.stdin, process.stdout

    def read(self) -> str:
        if not (line := self.answers.readline()):
            raise ChildProcessError(f"process {self.pid} died")
        return line.strip()

    def ask(self, question: object) -> str:
        print(question, file=self.questions, flush=True)
        return self.read()

    def expect(self, question: object, answer: object) -> None:
        """A time counts only if the command did its job."""
        if (got := self.ask(question)) != str(answer):
            sys.exit(f"process {self.pid} answers {question} with {got}, not {answer}")


@dataclass
class Bench:
    """One group's settings and scratch folder."""

    group: str
    binary: Path
    folder: Path
    trials: int
    json: bool

    def shell(self, script: str, *sources: str) -> None:
        """Copies the named `sources` to the scratch folder, and runs `script` there."""
        for source in sources:
            shutil.copy(HERE / source, self.folder)
        subprocess.run(script, shell=True, cwd=self.folder, check=True)

    @contextmanager
    def target(self, *command: object) -> Iterator[Target]:
        pipe = subprocess.PIPE
        with subprocess.Popen(list(map(str, command)), cwd=self.folder, text=True, stdin=pipe, stdout=pipe) as process:
            try:
                target = Target(process)
                target.read()
                yield target
            finally:
                process.kill()

    def time(self, *command: object) -> Figures:
        """Runs a command that must succeed."""
        words = list(map(str, command))
        began = time.perf_counter()
        process = subprocess.Popen(words, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, words)
        return {"ms": (time.perf_counter() - began) * 1e3}

    def hotfix(self, *words: object) -> Figures:
        return self.time(self.binary, *words)

    def weigh(self, *words: object) -> Figures:
        """As `hotfix`, with its peak memory. A child of this process would count Python's memory as its own."""
        peak = self.folder / "peak"
        if not peak.exists():
            self.shell("cc -O2 peak.c -o peak", "peak.c")
        said = subprocess.run(
            [peak, self.binary, *map(str, words)], cwd=self.folder, check=True, stdout=subprocess.PIPE
        )
        nanoseconds, kibibytes = map(int, said.stdout.split())
        return {"ms": nanoseconds / 1e6, "peak MiB": kibibytes / 1024}

    def medians(self, trial: Callable[[], dict[str, Figures]]) -> dict[str, Figures]:
        """Repeats a trial that times several commands, so that a slow spell of the machine falls on all alike."""
        trials = [trial() for _ in range(self.trials)]
        return {name: median([one[name] for one in trials]) for name in trials[0]}

    def show(self, case: str, rows: dict[str, Figures]) -> None:
        for name, figures in rows.items():
            rounded = {key: round(value, 2) for key, value in figures.items()}
            if self.json:
                print(json.dumps({"group": self.group, "case": case, "command": name} | rounded), flush=True)
            else:
                cells = "".join(f"{value:>10} {key}" for key, value in rounded.items())
                print(f"{self.group:10}{case:18}{name:16}{cells}", flush=True)


def median(rows: list[Figures]) -> Figures:
    return {key: statistics.median(row[key] for row in rows) for key in rows[0]}


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))
