"""Runs another benchmark several times, each in a new process, and gives its median ratio and their range."""

import argparse
import json
import statistics
import subprocess
import sys


def run_once(name: str, options: list[str]) -> float:
    command = [sys.executable, "-m", f"benchmarks.{name}", *options]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout, end="", flush=True)
    if done.returncode:
        raise SystemExit(done.returncode)
    return float(json.loads(done.stdout.splitlines()[-1])["ratio"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, choices=range(2, 100), default=3, metavar="N")
    parser.add_argument("name", help="the benchmark")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="its own options")
    args = parser.parse_args()
    ratios = sorted(run_once(args.name, args.options) for _ in range(args.runs))
    print(json.dumps({"benchmark": args.name, "ratios": ratios, "ratio": statistics.median(ratios)}))


if __name__ == "__main__":
    main()
