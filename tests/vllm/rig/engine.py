"""One `vllm serve` process on CPU, and the requests that tests send it."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx

from harness import free_port, wait_for

#: SmolLM2-135M-Instruct, as scripts/setup-vllm leaves it.
SMOL = Path(sys.prefix) / "model"
#: What a router sends to prefill.
TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}

Json = dict[str, Any]

_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "PYTHONUNBUFFERED": "1",
}
_DEFAULTS = {
    "served-model-name": "model",
    "host": "127.0.0.1",
    "enforce-eager": True,
    "kv-cache-memory-bytes": 256 << 20,
    "gpu-memory-utilization": 0.05,
    "max-model-len": 2048,
}
_START_SECONDS = 600


def stock_config(role: str) -> tuple[Json, dict[str, str]]:
    """The settings and the environment of vLLM's own NixlConnector."""
    env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
    env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
    return {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}, env


def kvferry_config(role: str, sidecar: object, policy: str | None = None, **extra: object) -> Json:
    config: Json = {
        "kv_connector": "KvFerryConnector",
        "kv_connector_module_path": "kvferry.vllm",
        "kv_role": role,
        "kv_connector_extra_config": {"socket": str(sidecar), **extra},
    }
    return config | ({"kv_load_failure_policy": policy} if policy else {})


class Engine:
    """Starts at once, so that several can start side by side. `wait_ready` before use."""

    def __init__(
        self,
        model: Path,
        log: Path,
        env: Mapping[str, str] | None = None,
        under: Sequence[str] = (),
        **flags: object,
    ) -> None:
        """``under`` goes before the command, as `kvferry run` does."""
        self.port = free_port()
        command = [str(Path(sys.prefix) / "bin/vllm"), "serve", str(model), f"--port={self.port}"]
        chosen = _DEFAULTS | {name.replace("_", "-"): value for name, value in flags.items()}
        for name, value in chosen.items():
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            if value is not None:
                command += [f"--{name}"] if value is True else [f"--{name}", text]
        self._start([*under, *command], log, env)

    def _start(self, command: list[str], log: Path, env: Mapping[str, str] | None) -> None:
        self.url = f"http://127.0.0.1:{self.port}"
        # The engine closes a connection after 5 idle seconds, which would race with its next use.
        limits = httpx.Limits(keepalive_expiry=2)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, limits=limits)
        self._log, self._command, self._env = log, command, env
        environment = {**os.environ, **_ENVIRONMENT, **(env or {})}
        # Without cached bytecode, each of an engine's processes compiles all of vLLM again.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )

    def wait_ready(self) -> None:
        def answers() -> bool:
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/health").is_success
            return False

        self._wait_starting(answers)

    def wait_for_log(self, text: str) -> None:
        self._wait_starting(lambda: text in self.log())

    def _wait_starting(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the engine did not start: {self._log}\n{self.log()[-6000:]}")
            time.sleep(0.25)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.http.close()

    def restart(self) -> None:
        self.kill()
        self.port = free_port()
        command = [f"--port={self.port}" if "--port=" in word else word for word in self._command]
        self._start(command, self._log, self._env)
        self.wait_ready()

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    @contextlib.contextmanager
    def logging(self, text: str) -> Iterator[Callable[[], str]]:
        """The log must gain ``text`` during the block, or soon after. Gives its new part."""
        start = len(self.log())
        yield lambda: self.log()[start:]
        wait_for(lambda: text in self.log()[start:], f"{text!r} in {self._log}")

    def call_workers(self, method: str, *args: str) -> Any:
        response = self.http.post("/collective_rpc", json={"method": method, "args": args})
        return response.raise_for_status().json()["results"]

    def metric(self, name: str, label: str = "") -> float:
        pattern = rf"^vllm:{name}\{{.*{re.escape(label)}.*\}} (\S+)$"
        values = re.findall(pattern, self.http.get("/metrics").text, re.MULTILINE)
        if not values:
            raise LookupError(f"the engine has no metric {name} {label}")
        return sum(map(float, values))

    def transferred(self) -> int:
        """The prompt tokens that vLLM counts as loaded from another engine, since it started."""
        return int(self.metric("prompt_tokens_by_source_total", '"external_kv_transfer"'))

    def computed(self) -> int:
        """The prompt tokens that vLLM counts as computed here, since it started."""
        return int(self.metric("prompt_tokens_by_source_total", '"local_compute"'))

    def post(self, prompt: object, ticket: object = None, **fields: object) -> httpx.Response:
        return self.http.post("/v1/completions", json=completion(prompt, ticket, **fields))

    def complete(self, prompt: object, ticket: object = None, **fields: object) -> Json:
        response = self.post(prompt, ticket, **fields)
        if not response.is_success:
            raise RuntimeError(f"{response.status_code} {response.text}\n{self.log()[-4000:]}")
        return dict(response.json())

    @contextlib.contextmanager
    def sending(self, body: Json) -> Iterator[None]:
        """Sends a completion request, and hangs up at the end of the block."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        with contextlib.closing(connection):
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            yield

    def prefill(self, prompt: Sequence[object], **fields: object) -> Any:
        """The ticket for a prompt, asked for as a router would."""
        return self.complete(prompt, TO_PREFILL, max_tokens=1, **fields)["kv_transfer_params"]


class Router(Engine):
    """vllm-router in front of one decode engine, and prefill engines that take turns."""

    def __init__(self, prefills: Sequence[Engine], decode: Engine, log: Path) -> None:
        self.port = free_port()
        command = [str(Path(sys.prefix) / "bin/vllm-router"), "--vllm-pd-disaggregation"]
        command += ["--host=127.0.0.1", f"--port={self.port}", "--worker-startup-check-interval=1"]
        command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        command += [word for prefill in prefills for word in ("--prefill", prefill.url)]
        command += ["--prefill-policy=round_robin"] if len(prefills) > 1 else []
        self._start([*command, "--decode", decode.url], log, None)


def completion(prompt: object, ticket: object = None, **fields: object) -> Json:
    """The body of a short greedy completion that reports its logprobs."""
    body: Json = {"model": "model", "prompt": prompt, "max_tokens": 4, "temperature": 0}
    body |= {"logprobs": 5, "ignore_eos": True, "return_tokens_as_token_ids": True}
    return body | ({} if ticket is None else {"kv_transfer_params": ticket}) | fields
