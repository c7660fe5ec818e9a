"""Mixed rollouts, a third of them broken, on two Tritons under continuous requests."""

import argparse
import itertools
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from dev.cluster import Cluster
from dev.minio import Bucket, Minio
from dev.process import wait_until
from dev.running import Operator
from dev.samples import (
    FAIL_ON_LOAD,
    Manifest,
    ask,
    model_manifest,
    offset,
    python_scaler,
    secret_manifest,
    upload,
)
from dev.triton import InferenceError, Mode, Triton
from triton_operator.api.status import Status

MODEL = "soak"
GOOD = ("version", "config", "both", "replaced", "lower", "signature")
BROKEN = ("broken version", "broken both", "broken config", "broken replacement", "broken signature")
FAULTS = ("failed requests", "wrong answers", "server exits", "wrong outcomes", "fresh servers that failed")
# A polling server never says that a reload failed, so the operator has to wait this out.
_POLL_LOAD_TIMEOUT = "45s"


@dataclass(frozen=True)
class Wish:
    """A model that answers factor + offset. Offsets are thousands, so an answer shows where both came from."""

    factor: int = 1
    offset: int | str = 0
    version: int | None = None
    any_width: bool = False
    on_load: str = "pass"

    @property
    def answer(self) -> int:
        return self.factor + int(self.offset)

    def manifest(self, bucket: Bucket, namespace: str) -> Manifest:
        files = python_scaler(self.factor, on_load=self.on_load)
        if self.any_width:
            files["config.pbtxt"] = files["config.pbtxt"].replace(b"[3]", b"[-1]")
        pin = {"version": self.version} if self.version else {}
        uri = upload(bucket, str(self.factor), files)
        return model_manifest(MODEL, uri, namespace, config=offset(self.offset), **pin)


def _next_wish(kind: str, served: Wish, version: int, serial: int) -> Wish:
    new = replace(served, factor=serial, version=None)
    return {
        "version": new,
        "config": replace(served, offset=1000 * serial),
        "both": replace(new, offset=1000 * serial),
        "replaced": replace(new, version=version),
        "lower": replace(new, version=max(1, version - 1)),
        "signature": replace(new, any_width=not served.any_width),
        "broken version": replace(new, on_load=FAIL_ON_LOAD),
        "broken both": replace(new, on_load=FAIL_ON_LOAD, offset=1000 * serial),
        "broken config": replace(served, offset="not a number"),
        "broken replacement": replace(new, on_load=FAIL_ON_LOAD, version=version),
        "broken signature": replace(new, on_load=FAIL_ON_LOAD, any_width=not served.any_width),
    }[kind]


class _Traffic:
    def __init__(self, servers: list[Triton], tally: Counter[str]) -> None:
        self.right: set[int] = set()
        self.between: set[int] = set()
        self._tally, self._lock, self._stop = tally, threading.Lock(), threading.Event()
        self._threads = [
            threading.Thread(target=self._ask, args=(server,), daemon=True) for server in servers
        ]

    def __enter__(self) -> None:
        for thread in self._threads:
            thread.start()

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _ask(self, server: Triton) -> None:
        while not self._stop.wait(0.005):
            right, between, verdict = self.right, self.between, None
            try:
                answer = ask(server, MODEL)
                if answer not in right | self.right:
                    expected = answer in between | self.between
                    verdict = (
                        "answers from the new version under the old config" if expected else "wrong answers"
                    )
            except InferenceError as error:
                print(error)
                verdict = "failed requests"
            with self._lock:
                self._tally.update(["requests", verdict] if verdict else ["requests"])


def soak(
    cluster: Cluster, minio: Minio, namespace: str, folder: Path, mode: Mode, rollouts: int
) -> Counter[str]:
    tally: Counter[str] = Counter()
    repository, bucket = folder / "volume" / "repository", minio.create_bucket(namespace)

    def roll_out(wish: Wish) -> Status:
        def settled() -> Status | None:
            body = cluster.get("tm", MODEL, "-n", namespace)
            status = Status.model_validate(body["status"])
            done = status.holds("Stalled") or status.holds("Ready")
            if (
                done
                and status.holds("Loaded")
                and status.observed_generation == body["metadata"]["generation"]
            ):
                return status
            time.sleep(0.3)
            return None

        cluster.apply(wish.manifest(bucket, namespace))
        try:
            return wait_until(settled, 180, f"the rollout of {wish}")
        except TimeoutError as error:
            error.add_note(str(cluster.get("tm", MODEL, "-n", namespace)["status"]))
            error.add_note("\n".join(server.log()[-3000:] for server in servers))
            raise

    with ExitStack() as stack:
        servers = [
            stack.enter_context(Triton(repository, folder / f"triton-{index}", mode)) for index in range(2)
        ]
        flags = [f"--namespace={namespace}", *(f"--triton-url={server.url}" for server in servers)]
        flags += [f"--load-timeout={_POLL_LOAD_TIMEOUT}"] if mode == "poll" else []
        stack.enter_context(
            Operator(cluster.operator_kubeconfig, folder / "volume", folder / "operator.log", flags)
        )
        cluster.apply(secret_manifest(minio, namespace))
        served = Wish()
        status = roll_out(served)
        traffic = _Traffic(servers, tally)
        traffic.right = {served.answer}
        stack.enter_context(traffic)

        good, broken = itertools.cycle(GOOD), itertools.cycle(BROKEN)
        for index in range(rollouts):
            fails = index % 3 == 2
            kind = next(broken if fails else good)
            wish = _next_wish(kind, served, status.version or 1, index + 2)
            if not fails:
                traffic.between = {replace(wish, offset=served.offset).answer}
                traffic.right = {served.answer, wish.answer}
                served = wish
            status = roll_out(wish)
            traffic.right, traffic.between = {served.answer}, set()
            tally["broken rollouts" if fails else "good rollouts"] += 1
            tally["wrong outcomes"] += status.holds("Ready") == fails
            if fails:
                with Triton(repository, folder / "triton-fresh") as fresh:
                    ready = {row["state"] for row in fresh.index()} == {"READY"}
                    tally["fresh servers that failed"] += not ready or ask(fresh, MODEL) != served.answer
            print(f"{index + 1:3} {kind:20} versions {status.versions}", flush=True)
        tally["server exits"] = sum(not server.alive for server in servers)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dev.soak", description=__doc__)
    parser.add_argument("--mode", choices=["explicit", "poll"], default="explicit")
    parser.add_argument("--rollouts", type=int, default=50)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(Cluster(folder / "cluster"))
        cluster.install_crd()
        minio = stack.enter_context(Minio(folder / "minio"))
        tally = soak(cluster, minio, "default", folder, arguments.mode, arguments.rollouts)
    for name in dict.fromkeys([*tally, *FAULTS]):
        print(f"{tally[name]:8} {name}")
    raise SystemExit(any(tally[name] for name in FAULTS))


if __name__ == "__main__":
    main()
