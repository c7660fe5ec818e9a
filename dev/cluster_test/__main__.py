"""Runs the scenarios on two nodes of its own, or in an existing cluster. The last line is the verdict."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from dev import tools
from dev.cluster_test import images, isolation, local_scenarios, nodes, scenarios
from dev.cluster_test.scenarios import NotRun
from dev.cluster_test.site import Site
from dev.kubectl import Kubectl

_PACKAGES = {"buildah": "buildah", "debootstrap": "debootstrap", "ip": "iproute2", "unshare": "util-linux"}
_MAX_IMAGE_BYTES = 1_600_000_000
_VERDICT, _IMAGES = "verdict", "images.json"
_STORAGE = {"Shared": scenarios.SCENARIOS, "Local": local_scenarios.SCENARIOS}
_BY_NAME = {scenario.__name__: scenario for group in _STORAGE.values() for scenario in group}


def run_scenarios(cluster: Kubectl, folder: Path, shared_class: str | None, args: argparse.Namespace) -> str:
    """Runs the scenarios and returns the verdict. It stops at a failure, since each scenario builds on the last."""
    requests, not_run = Counter[str](), 0
    chosen = [
        each for storage, group in _STORAGE.items() if args.storage in (None, storage) for each in group
    ]
    if args.only:
        chosen = [_BY_NAME[name] for name in args.only]
    with Site(cluster, folder, shared_class) as site:
        for scenario in chosen:
            name, started, site.requests = scenario.__name__.replace("_", " "), time.monotonic(), Counter()
            try:
                scenario(site)
            except NotRun as why:
                not_run += 1
                print(f"not run  {name}: {why}", flush=True)
                continue
            except Exception:
                print(site.describe(), traceback.format_exc(), sep="\n", flush=True)
                if args.keep:
                    input(f"Kept until Enter. The kubeconfig is {cluster.kubeconfig}.")
                return f"FAILED: {name}"
            requests += site.requests
            tally = "".join(f", {count} {kind}" for kind, count in site.requests.items())
            print(f"ok       {name} ({time.monotonic() - started:.0f} s{tally})", flush=True)
    skipped = f", {not_run} not run" if not_run else ""
    return (
        f"PASSED: {len(chosen) - not_run} scenarios{skipped}, {requests['answered']} requests answered, "
        f"{requests['failed']} failed while no replica was up"
    )


def on_own_nodes(folder: Path) -> str:
    _require_root()
    archives = images.build_all()
    if (size := archives[f"{images.REPOSITORY}:current"].stat().st_size) >= _MAX_IMAGE_BYTES:
        return f"FAILED: the operator's image has {size:,} bytes, and must stay under {_MAX_IMAGE_BYTES:,}"
    (folder / _IMAGES).write_text(json.dumps({name: str(path) for name, path in archives.items()}))
    nodes.node_root()
    command = [sys.executable, "-m", "dev.cluster_test", f"--isolated={folder}", *sys.argv[1:]]
    if isolation.run_isolated(command, folder):
        return "FAILED: the nodes could not be run"
    return (folder / _VERDICT).read_text()


def in_existing_cluster(folder: Path, args: argparse.Namespace) -> str:
    if not args.context:
        raise SystemExit("name a context of your kubeconfig, as in CONTEXT=kind-kind")
    view = [tools.binary("kubectl"), "config", "view", "--minify", "--flatten", f"--context={args.context}"]
    (folder / "kubeconfig").write_bytes(subprocess.run(view, check=True, stdout=subprocess.PIPE).stdout)
    # The user's home, since a cloud's login plugin keeps its credentials there.
    return run_scenarios(Kubectl(folder / "kubeconfig", Path.home()), folder, args.shared_class, args)


def _require_root() -> None:
    if os.geteuid():
        raise SystemExit("this needs root, to build images and to run kubelets")
    if missing := [package for program, package in _PACKAGES.items() if not shutil.which(program)]:
        raise SystemExit(f"this needs the packages {', '.join(missing)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dev.cluster_test", description=__doc__)
    parser.add_argument(
        "--images", action="store_true", help="only build the images, and list their archives"
    )
    parser.add_argument("--context", help="a cluster that has those images, in place of the two nodes")
    parser.add_argument("--shared-class", help="its ReadWriteMany storage class, if it has one")
    parser.add_argument(
        "--storage", choices=list(_STORAGE), help="only the scenarios with this triton.storage"
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=list(_BY_NAME),
        metavar="SCENARIO",
        help="only these scenarios, in this order",
    )
    parser.add_argument("--keep", action="store_true", help="after a failure, wait before cleaning up")
    parser.add_argument("--isolated", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if folder := args.isolated:
        archives = {name: Path(path) for name, path in json.loads((folder / _IMAGES).read_text()).items()}
        with nodes.two_nodes(folder, archives) as cluster:
            (folder / _VERDICT).write_text(run_scenarios(cluster, folder, nodes.STORAGE_CLASS, args))
        return
    tools.STACK.mkdir(exist_ok=True)
    try:
        if args.images:
            _require_root()
            for archive in images.build_all().values():
                print(f"{archive}  {archive.stat().st_size / 1e6:.0f} MB")
            return
        with TemporaryDirectory(prefix="cluster-test-", dir=tools.STACK) as name:
            folder = Path(name)
            verdict = on_own_nodes(folder) if args.context is None else in_existing_cluster(folder, args)
    except KeyboardInterrupt:
        verdict = "FAILED: interrupted"
    except (Exception, SystemExit) as error:
        verdict = f"FAILED: {error}"
    print(verdict)
    sys.exit(not verdict.startswith("PASSED"))


if __name__ == "__main__":
    main()
