"""Runs the benchmarks that are named, or all of them. NAME:PART runs one part of a benchmark that has parts."""

import argparse
import importlib
import os

from dev.running import NO_SETTLING

BENCHMARKS = (
    "transfer",
    "inspection",
    "conversion",
    "serving",
    "images",
    "tables",
    "packages",
    "scale",
    "mirrors",
    "rollout",
    "evaluation",
    "gateway",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dev.bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or BENCHMARKS
    chosen = [name.split(":") for name in names]
    for name, *parts in chosen:
        if name not in BENCHMARKS:
            parser.error(f"there is no benchmark {name}; choose from {', '.join(BENCHMARKS)}")
        known = getattr(importlib.import_module(f"dev.bench.{name}"), "PARTS", ()) if parts else ()
        if unknown := [part for part in parts if part not in known]:
            parser.error(f"{name} has no part {unknown[0]}; its parts are: {', '.join(known) or 'none'}")
    os.environ.update(NO_SETTLING)
    for name, *parts in chosen:
        print(f"\n## {name.capitalize()}\n", flush=True)
        importlib.import_module(f"dev.bench.{name}").run(*parts)


if __name__ == "__main__":
    main()
