"""Kills, freezes, partitions and disconnects real sidecars under load, and checks every byte."""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# A user namespace needs no root. When the first process of a PID namespace ends, so do the rest.
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
# Exit handlers would wait for frozen engines.
INSIDE = """
import os, sys, traceback, chaos.run
try:
    chaos.run.main(*sys.argv[1:])
except BaseException:
    traceback.print_exc()
    os._exit(1)
os._exit(0)
"""
ROUTES = ["nixl-writes", "nixl-reads", "tcp"]
#: Each route has a cluster where processes and hosts fail, one where only connections break, one
#: where one of two paths fails, and one with caches, where sidecars are drained and cleared too.
MIXES = ["all", "breaks", "paths", "cache"]
TIMED = {
    "kill sidecar": "from kill to outcome",
    "freeze sidecar": "from freeze to outcome, less --stall-timeout",
    "partition": "from partition to outcome, less --stall-timeout",
}


def check_namespaces():
    try:
        probe = subprocess.run([*ISOLATE, "true"], capture_output=True, text=True)
        problem = probe.returncode and probe.stderr.strip()
    except OSError as error:
        problem = error
    if problem:
        sys.exit(
            f"the chaos run cannot make its namespaces ({problem}); allow unprivileged user "
            "namespaces (on Ubuntu: sysctl kernel.apparmor_restrict_unprivileged_userns=0), or run "
            "it as root outside a container"
        )


def start(folder, route, mix, *arguments):
    folder = Path(folder, mix)
    folder.mkdir(exist_ok=True)
    env = {
        **os.environ,
        "PYTHONPATH": f"{ROOT / 'python'}:{ROOT / 'tests'}",
        "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
        "OPENBLAS_NUM_THREADS": "1",
        "TMPDIR": str(folder),
    }
    command = [sys.executable, "-c", INSIDE, folder, route, mix, *map(str, arguments)]
    with Path(folder, f"{route}-faults.log").open("w") as log:
        return subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *ISOLATE, *command],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        )


def show(route, report):
    def tally(counts, prefix=""):
        found = sorted((name, n) for name, n in counts.items() if name.startswith(prefix))
        return ", ".join(f"{name.removeprefix(prefix)} {n}" for name, n in found)

    counts, footprints = report["counts"], report["footprints"]
    print(f"{route}: {sum(report['faults'].values())} faults in {report['seconds']:.0f} s")
    print(f"  faults: {tally(report['faults'])}")
    print(f"  connections hit: {tally(counts, 'connections ')}")
    if "bytes flipped" in counts:
        print(f"  bytes flipped: {counts['bytes flipped']}, noticed: {counts['damage noticed']}")
    print(f"  loads: {tally(counts, 'load ')}")
    if "cache limit" in counts:
        print(f"  fetches: {tally(counts, 'fetch ')}")
        print(f"  the first sidecar's cache: {tally(counts, 'cache ')}")
    print(f"  leases: {tally(counts, 'lease ')}")
    print(f"  loads between the other nodes during timed faults: {tally(counts, 'bystander ')}")
    print(f"  tokens checked: {counts['tokens checked']}")
    print(f"  broken loads with an intact prefix: {counts['intact prefixes']}")
    for kind, title in TIMED.items():
        if times := report["outcome_seconds"].get(kind):
            median, worst = statistics.median(times), max(times)
            print(f"  {title}: median {median:.3f} s, worst {worst:.3f} s, of {len(times)}")
    print("  idle sidecars, of which the first is never restarted:")
    for point in footprints:
        memory = " ".join(f"{one['memory_kib'] / 1024:6.1f}" for one in point["sidecars"])
        descriptors = " ".join(f"{one['descriptors']:3}" for one in point["sidecars"])
        print(f"    after {point['faults']:4} faults: {memory} MiB, {descriptors} descriptors")


def main():
    parser = argparse.ArgumentParser(prog="python tests/chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="shared among the clusters")
    parser.add_argument("--route", choices=ROUTES, help="by default all, at once")
    parser.add_argument("--mix", choices=MIXES, help="by default each in turn")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 30))
    parser.add_argument(
        "--stall", type=float, default=0.3, help="the shortest stall timeout, in seconds"
    )
    options = parser.parse_args()
    check_namespaces()
    routes = [options.route] if options.route else ROUTES
    mixes = [options.mix] if options.mix else MIXES
    folder = tempfile.mkdtemp(prefix="kvf-chaos-")
    each = -(-options.faults // (len(routes) * len(mixes)))
    print(f"seed {options.seed}; the logs are in {folder}, and stay if the run fails", flush=True)
    failed = False
    for mix in mixes:
        runs = {}
        # Clusters start one at a time, while the others rest. Behind their traffic on two cores,
        # a first NIXL connection can wait longer than the stall timeout for the processor.
        for route in routes:
            runs[route] = start(folder, route, mix, each, options.seed, options.stall)
            runs[route].stdout.readline()
        for run in runs.values():
            run.stdin.close()
        for route, run in runs.items():
            report = run.stdout.read()
            if run.wait() == 0:
                show(f"{route}, {mix}", json.loads(report))
            else:
                failed = True
                log = Path(folder, mix, f"{route}-faults.log").read_text()
                print(f"{route}, {mix}: FAILED\n{log[-4000:]}")
            sys.stdout.flush()
    if failed:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
