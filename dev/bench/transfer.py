"""Times a running operator, from apply to `Deployed`, against other downloaders on a loopback MinIO.

`transfer:PART` runs one of PARTS alone. For more choice:
python -m dev.bench.transfer --repeats 1 --parts small,resume --tools triton-operator,s5cmd
"""

import argparse
import os
import platform
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from dev.bench.downloaders import OURS, TOOLS, Job, Sample
from dev.bench.running_operator import RunningOperator
from dev.cluster import Cluster
from dev.minio import Minio
from dev.proxy import Proxy
from dev.tools import STACK

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
REPEATS = 3
RIVALS = ("s5cmd", "rclone")
# kserve-storage takes longer than these together, so it runs only if --tools names it.
DEFAULT_TOOLS = (OURS, *RIVALS)
LATENCY = 0.02
BYTES_PER_SECOND = 50e6
# The operator waits until a prefix's newest file is 5 s old, and a store gives its times in whole seconds.
SETTLE_SECONDS = 7


@dataclass(frozen=True)
class Work:
    files: int
    size: int

    def __str__(self) -> str:
        unit, name = next(pair for pair in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")) if self.size >= pair[0])
        return f"{self.files:,} x {self.size / unit:.4g} {name}"

    @property
    def total(self) -> int:
        return self.files * self.size


LARGE, SHARDS, SMALL = Work(1, 2 * GIB), Work(8, 256 * MIB), Work(2000, 32 * KIB)
# The first model of each operator, which is not timed. It makes the operator import its modules and make its client.
WARM_UP = Work(64, KIB)
# The work, whether it goes through the proxy, and the goal against the faster of s5cmd and rclone.
RACES = {
    "large": (LARGE, False, 1.1),
    "shards": (SHARDS, False, 1.1),
    "small": (SMALL, False, 1.5),
    "large-far": (LARGE, True, 1.1),
    "shards-far": (SHARDS, True, 1.1),
    "small-far": (SMALL, True, 1.5),
}
PARTS = (*RACES, "changed", "resume", "memory")


class Bench:
    def __init__(self, stack: ExitStack, repeats: int, tools: Sequence[str], scale: float) -> None:
        self._repeats, self._tools, self._scale = repeats, tools, scale
        STACK.mkdir(exist_ok=True)
        # Not in /tmp, which may be memory.
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=STACK)))
        self._minio = stack.enter_context(Minio(self._folder / "minio"))
        self._cluster = stack.enter_context(Cluster(self._folder / "cluster"))
        self._cluster.install_crd()
        self._bucket = self._minio.create_bucket("bench")
        self._uploaded: set[Work] = set()
        self._last_upload = 0.0

    def race(self, work: Work, far: bool, goal: float) -> list[str]:
        work = self._scaled(work)
        samples: dict[str, list[Sample]] = {tool: [] for tool in self._tools}
        with ExitStack() as stack:
            warm_up, job = self._job(WARM_UP), self._job(work)
            if far:
                proxy = Proxy(job.endpoint, latency=LATENCY, bytes_per_second=BYTES_PER_SECOND)
                job = replace(job, endpoint=stack.enter_context(proxy).endpoint, far=True)
            ours = replace(job, target=self._folder / "volume")
            ours.clear()
            operator = stack.enter_context(RunningOperator(self._cluster, ours))
            self._settle()
            self._deploy(operator, replace(ours, uri=warm_up.uri), WARM_UP)
            for repeat in range(self._repeats):
                turn = repeat % len(self._tools)
                for tool in [*self._tools[turn:], *self._tools[:turn]]:
                    if tool == OURS:
                        samples[tool].append(self._deploy(operator, ours, work))
                    else:
                        samples[tool].append(self._pull(job, tool, work))
                        job.clear()
        seconds = {tool: median(sample.seconds for sample in runs) for tool, runs in samples.items()}
        rivals = [seconds[tool] for tool in RIVALS if tool in seconds]
        ratio = f"{seconds[OURS] / min(rivals):.2f}" if rivals and OURS in seconds else "-"
        cells = [
            f"{seconds[tool]:.2f} ({median(s.cpu_seconds for s in samples[tool]):.1f})" for tool in samples
        ]
        return [f"{work}, far" if far else str(work), *cells, ratio, f"{goal:.1f}"]

    def changed(self) -> list[str]:
        work = self._scaled(SHARDS)
        with Proxy(self._minio.endpoint) as proxy:
            job = self._job(work)
            self._pull(job, OURS, work)
            self._upload(work, 0, seed=-1)
            self._settle()
            replace(job, endpoint=proxy.endpoint).run(OURS)
        return [f"{work}, one changed", f"{proxy.downloaded_bytes / work.total:.1%} downloaded", "12.5%"]

    def resume(self) -> list[str]:
        work = self._scaled(LARGE)
        job = self._job(work)
        job.clear()
        self._settle()
        job.run(OURS, kill_when=lambda: job.written_bytes() >= 0.9 * work.total)
        killed = job.written_bytes() / work.total
        with Proxy(job.endpoint) as proxy:
            replace(job, endpoint=proxy.endpoint).run(OURS)
        self._require_complete(job, OURS, work)
        after = proxy.downloaded_bytes / work.total
        return [f"{work}, killed at {killed:.0%}", f"{after:.1%} downloaded after the restart", "20%"]

    def memory(self) -> list[str]:
        large = self._scaled(LARGE)
        peaks = []
        for work in (replace(large, size=large.size // 10), large, self._scaled(SMALL)):
            peaks.append(f"{self._pull(self._job(work), OURS, work).peak_mb:.0f} MB for {work}")
        return ["Peak resident memory", "; ".join(peaks), "150 MB"]

    def _deploy(self, operator: RunningOperator, job: Job, work: Work) -> Sample:
        os.sync()
        with operator.deployed(job.uri, work.total) as sample:
            self._require_complete(job, OURS, work)
        print(f"{work}: {OURS} took {sample.seconds:.2f} s", file=sys.stderr)
        return sample

    def _settle(self) -> None:
        time.sleep(max(0, self._last_upload + SETTLE_SECONDS - time.monotonic()))

    def _pull(self, job: Job, tool: str, work: Work) -> Sample:
        job.clear()
        self._settle()
        sample = job.run(tool)
        self._require_complete(job, tool, work)
        print(f"{work}: {tool} took {sample.seconds:.2f} s", file=sys.stderr)
        return sample

    def _require_complete(self, job: Job, tool: str, work: Work) -> None:
        if (pulled := job.pulled_bytes(tool)) != work.total:
            raise RuntimeError(f"{tool} left {pulled} of {work.total} bytes")

    def _scaled(self, work: Work) -> Work:
        if work is SMALL:
            return replace(work, files=max(1, int(work.files * self._scale)))
        return replace(work, size=int(work.size * self._scale))

    def _job(self, work: Work) -> Job:
        if work not in self._uploaded:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda number: self._upload(work, number, seed=number), range(work.files)))
            self._uploaded.add(work)
        uri = self._bucket.uri(f"{work.files}x{work.size}")
        return Job(self._minio, self._minio.endpoint, uri, self._folder / "target")

    def _upload(self, work: Work, number: int, seed: int) -> None:
        """As boto3 and the AWS CLI do: in parts of 8 MiB, with CRC32."""
        block = random.Random(f"{work} {seed}").randbytes(min(work.size, MIB + 1))
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            for start in range(0, work.size, len(block)):
                file.write(block[: work.size - start])
            file.flush()
            self._bucket.put(f"{work.files}x{work.size}/{number:05}.bin", Path(file.name))
        self._last_upload = time.monotonic()


def run(*parts: str, repeats: int = REPEATS, tools: Sequence[str] = DEFAULT_TOOLS, scale: float = 1) -> None:
    rows = parts or PARTS
    with ExitStack() as stack:
        bench = Bench(stack, repeats, tools, scale)
        print(f"{_hardware()}.\n")
        if races := [bench.race(*RACES[row]) for row in rows if row in RACES]:
            _print_table(["Work", *tools, "Ratio", "Goal"], races)
            print(
                f"Seconds until the bytes are durable (and CPU seconds), medians of {repeats}, interleaved. "
                "The operator's time is from apply to Deployed. "
                "The ratio is to the faster of s5cmd and rclone. "
                f"Far: a proxy adds {LATENCY * 1000:.0f} ms a request and allows "
                f"{BYTES_PER_SECOND / 1e6:.0f} MB/s a connection; there s5cmd and rclone are set to "
                "16 connections a large file, and 64 files or more at once.\n"
            )
        if others := [getattr(bench, row)() for row in rows if row not in RACES]:
            _print_table(["Work", f"{OURS} sync", "Goal, at most"], others)


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def _hardware() -> str:
    cpus = Path("/proc/cpuinfo").read_text()
    model = next(iter(re.findall(r"model name\s*: (.*)", cpus)), platform.machine())
    sha = "with" if re.search(r"\b(sha_ni|sha2)\b", cpus) else "without"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    filesystem = max((len(mount[1]), mount[2]) for mount in mounts if STACK.is_relative_to(mount[1]))[1]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model} {sha} SHA extensions, {memory:.0f} GiB, "
        f"{filesystem}, Python {platform.python_version()}; MinIO and the API server share them"
    )


def _some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if not set(text.split(",")) <= set(choices):
            raise argparse.ArgumentTypeError(f"choose from {','.join(choices)}")
        return text.split(",")

    return parse


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m dev.bench.transfer", description=__doc__)
    parser.add_argument("--repeats", type=int, default=REPEATS)
    parser.add_argument("--parts", type=_some_of(PARTS), default=PARTS, help=",".join(PARTS))
    parser.add_argument("--tools", type=_some_of(TOOLS), default=DEFAULT_TOOLS, help=",".join(TOOLS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the amount of work")
    options = vars(parser.parse_args())
    run(*options.pop("parts"), **options)
