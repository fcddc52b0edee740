"""What an operator does to a sidecar: commands, probes and scrapes."""

import json
import os
import subprocess
import urllib.error
import urllib.request

from prometheus_client.openmetrics.parser import text_string_to_metric_families

from harness.sidecar import BINARY, free_port

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def kvferry(*arguments, env=None, prefix=(), timeout=120, **options):
    """Runs the binary to its end."""
    return subprocess.run(
        [*prefix, BINARY, *map(str, arguments)],
        env={**os.environ, "UCX_NET_DEVICES": "lo", **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def doctor(*flags, **options):
    """The findings, each of which has a fix unless it is in order."""
    run = kvferry("doctor", "--json", *flags, **options)
    findings = json.loads(run.stdout)
    assert all((one["verdict"] == "ok") != bool(one["fix"]) for one in findings), findings
    assert run.returncode == any(one["verdict"] == "fail" for one in findings), run
    return findings


def mounting(*steps):
    """A prefix that runs these shell commands in a mount namespace, and then the command."""
    script = " && ".join([*steps, 'exec "$@"'])
    user = ["--map-root-user"] if os.geteuid() else []
    return ["unshare", *user, "--mount", "sh", "-c", script, "sh"]


def showing_gpus(*steps):
    """The same, on a machine whose sysfs shows two NVIDIA GPUs, at the stand-in's addresses."""
    devices = "/sys/bus/pci/devices"
    make = [f"mount -t tmpfs none {devices}"]
    for folder in (f"{devices}/0000:e{n}:00.0" for n in range(2)):
        make.append(f"mkdir {folder}")
        for name, value in {"vendor": "0x10de", "class": "0x030200", "device": "0x2330"}.items():
            make.append(f"echo {value} >{folder}/{name}")
    return mounting(*make, *steps)


def get(url):
    """The status and the body."""
    try:
        with _direct.open(url, timeout=30) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def observed(cluster, **options):
    """A sidecar with a metrics port."""
    return cluster.sidecar(**{"transport": "tcp", "metrics": f"127.0.0.1:{free_port()}", **options})


def page(sidecar, path):
    return get(f"http://{sidecar.flags['metrics']}{path}")


class Scrape:
    """One reading of ``/metrics``. Calling it sums a metric's series that have these labels."""

    def __init__(self, sidecar):
        families = list(text_string_to_metric_families(page(sidecar, "/metrics")[1]))
        self.families = {family.name for family in families}
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        found = [
            sample.value
            for sample in self.samples
            if sample.name == f"kvferry_{name}" and labels.items() <= sample.labels.items()
        ]
        assert found, f"no series of {name} has {labels}"
        return sum(found)
