"""Running the manual's commands. Each follows a comment ``<!-- run: NAME -->`` on its page."""

import json
import os
import re
import subprocess

import httpx
from rig.engine import _ENVIRONMENT, Engine

import kvferry
from harness import BINARY, ROOT, wait_for


def command(name):
    pattern = rf"<!-- run: {name} -->\n```sh\n(.*?)\n```"
    pages = [page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))]
    (found,) = [block for page in pages for block in re.findall(pattern, page, re.DOTALL)]
    return found


class Program(Engine):
    """A documented command that serves on ``port``."""

    def __init__(self, script, port, log, env):
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self._log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                ["bash", "-euc", script],
                cwd=ROOT,
                env=env,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def stream(self, path, body):
        """The chunks of a streamed reply."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.is_success, response.read()
            *chunks, last = [
                line[6:] for line in response.iter_lines() if line.startswith("data: ")
            ]
        assert last == "[DONE]"
        return [json.loads(chunk) for chunk in chunks]


class Sidecar:
    def __init__(self, socket, program):
        self.socket, self.log = str(socket), program.log
        program.wait_for_log("ready")

    def status(self):
        return kvferry.status(self.socket, timeout=30)


class Shell:
    """What the manual's commands take from their reader: a folder, a model and a few flags."""

    def __init__(self, stack, folder, model, flags):
        self.folder, self._stack = folder, stack
        self._env = os.environ | _ENVIRONMENT | {"RUN": str(folder), "MODEL": str(model)}
        self._env |= {"ENGINE_FLAGS": flags, "PYTHONPATH": str(ROOT / "python")}
        # Without this a worker is a process of its own, and slower to start.
        self._env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        # Longer than any wait here, so that no test can take an expiry for a release.
        self._env["KVFERRY_LEASE_TTL"] = "10m"
        self._env.pop("PYTHONDONTWRITEBYTECODE", None)

    def start(self, name, port, *, venv="vllm", flags="", env=None, before=""):
        path = f"{ROOT}/.venv-{venv}/bin:{BINARY.parent}:{os.environ['PATH']}"
        script = f"{before}\n{command(name)} {flags}"
        env = self._env | {"PATH": path} | (env or {})
        program = Program(script, port, self.folder / f"{name}.log", env)
        self._stack.callback(program.kill)
        return program

    def output(self, name, **variables):
        script = ["bash", "-euc", command(name)]
        return subprocess.check_output(script, env=self._env | variables, timeout=60)

    def sidecars(self):
        self.prefill_sidecar, self.decode_sidecar = (
            Sidecar(self.folder / f"{side}.sock", self.start(f"{side}-sidecar", 0))
            for side in ("prefill", "decode")
        )

    def wait_no_lease(self):
        wait_for(lambda: not self.prefill_sidecar.status()["leases"], "prefill's blocks", 120)
