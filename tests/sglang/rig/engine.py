"""SGLang's processes on CPU, and the requests that tests send them."""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from harness import free_port, wait_for

#: SmolLM2-135M-Instruct, as scripts/setup-sglang leaves it.
SMOL = Path(sys.prefix) / "model"
PAGE = 16
#: From 1.0 on, SGLang serves /slow_down only to its administrator.
_KEY = "administrator"

_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1] / "stand_in"), os.environ.get("PYTHONPATH")])
    ),
    "PYTHONUNBUFFERED": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    # Finding NCCL, SGLang would use it between CPU ranks too.
    "SGLANG_NCCL_SO_PATH": "absent",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Otherwise a convolution's state is rounded to bfloat16, whatever the model's type.
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    # 0.5.21 allocates pages with Triton kernels, whatever the device.
    "TRITON_INTERPRET": "1",
    # Otherwise an engine that has crashed waits a minute for its GPU.
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_DEFAULTS = {
    "host": "127.0.0.1",
    "device": "cpu",
    # Most CPUs multiply bfloat16 many times slower.
    "dtype": "float32",
    "attention_backend": "torch_native",
    "page_size": PAGE,
    "max_total_tokens": 2048,
    "max_running_requests": 16,
    "context_length": 2048,
    "mem_fraction_static": 0.9,
    "sleep_on_idle": True,
    "admin_api_key": _KEY,
}
#: The flags that turn reuse on.
REUSE = {
    "enable_unified_cache_external_linker": True,
    "unified_cache_external_linker_backend": "dynamic",
    "unified_cache_external_linker_config": {
        "linker_module_path": "kvferry.sglang.linker",
        "linker": "Linker",
    },
}
_MAIN = "sglang.launch_server"
_START_SECONDS = 600
_numbers = itertools.count(1)
_senders = ThreadPoolExecutor(32)


class Server:
    """Starts at once, so that several can start side by side. `wait_ready` before use."""

    def __init__(self, site, name, command, ready_path, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        # The engine closes a connection after 5 idle seconds, which would race with its next use.
        limits = httpx.Limits(keepalive_expiry=2)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, limits=limits)
        self.http.headers["Authorization"] = f"Bearer {_KEY}"
        self._ready_path = ready_path
        self._log = Path(site.folder) / f"{name}-{next(_numbers)}.log"
        environment = {**os.environ, **_ENVIRONMENT, **(env or {})}
        # Without cached bytecode, each of an engine's processes compiles all of SGLang again.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        with self._log.open("wb") as output:
            self.process = subprocess.Popen(
                [*command, "--port", str(self.port)],
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.http.close()

    def wait_ready(self):
        deadline = time.monotonic() + _START_SECONDS
        while True:
            with contextlib.suppress(httpx.TransportError):
                if self.http.get(self._ready_path).is_success:
                    return self
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"it did not start: {self._log}\n{self.log()[-6000:]}")
            time.sleep(0.25)

    def log(self):
        return self._log.read_text(errors="replace")

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def send(self, body):
        """The future reply to a request."""
        return _senders.submit(self.http.post, "/generate", json=body)

    def logprobs(self, body):
        return logprobs(self.send(body))


class Engine(Server):
    """With a sidecar, ``mode`` is prefill or decode. Keyword arguments become flags."""

    def __init__(self, site, mode=None, sidecar=None, model=SMOL, main=_MAIN, env=(), **flags):
        self.sidecar, self.bootstrap_port = sidecar, free_port()
        flags, env = {**_DEFAULTS, "nccl_port": free_port(), **flags}, dict(env)
        if sidecar:
            env["SGLANG_KVFERRY_SOCKET"] = sidecar.socket
        if mode:
            flags |= {"disaggregation_mode": mode, "disaggregation_transfer_backend": "nixl"}
        if mode == "prefill":
            flags["disaggregation_bootstrap_port"] = self.bootstrap_port
        if mode == "decode":
            flags["disaggregation_decode_retraction_backup"] = "cpu_tensor"
        command = [sys.executable, "-m", main, "--model-path", str(model)]
        for name, value in flags.items():
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            command += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
        super().__init__(site, mode or "single", command, "/health", env)

    def room(self, number=None):
        """What a router adds to both halves of a request for which this engine is prefill."""
        number = random.SystemRandom().randrange(1, 1 << 62) if number is None else number
        host, port = "127.0.0.1", self.bootstrap_port
        return {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": number}

    def flush(self):
        """Empties the prefix cache. SGLang refuses while any request holds blocks."""
        return self.post("/flush_cache").is_success

    def wait_idle(self):
        """An idle scheduler also checks that no block has leaked, and exits if one has."""
        wait_for(self.flush, f"{self._log} to be idle")
        if self.sidecar:
            self.sidecar.wait_idle()

    def abort(self, body):
        self.post("/abort_request", rid=body["rid"]).raise_for_status()

    @contextlib.contextmanager
    def slowed(self, seconds):
        """Each forward pass takes this much longer."""
        self.post("/slow_down", forward_sleep_time=seconds).raise_for_status()
        try:
            yield
        finally:
            self.post("/slow_down", forward_sleep_time=None).raise_for_status()


class Router(Server):
    def __init__(self, site, prefill, decode):
        command = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
        command += ["--prefill", prefill.url, str(prefill.bootstrap_port), "--decode", decode.url]
        command += ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1"]
        command += ["--prometheus-port", str(free_port()), "--worker-startup-check-interval", "1"]
        command += ["--disable-retries", "--disable-circuit-breaker", "--api-key", _KEY]
        super().__init__(site, "router", command, "/readiness")


def prompt(length, vocabulary=40_000):
    """Tokens that no earlier prompt began with."""
    rng = random.Random(next(_numbers))
    return [rng.randrange(10, vocabulary) for _ in range(length)]


def request(token_ids, new_tokens=4, **fields):
    """The body of a greedy request that reports its logprobs."""
    sampling = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
    body = {"input_ids": token_ids, "sampling_params": sampling, "rid": f"r{next(_numbers)}."}
    return body | {"return_logprob": True, "top_logprobs_num": 5, **fields}


def logprobs(sent):
    """For each new token, the likeliest five as (logprob, id)."""
    reply = sent.result()
    assert reply.is_success, reply.text
    steps = reply.json()["meta_info"]["output_top_logprobs"]
    assert steps, reply.text
    # They are float32. The router changes the last digit of their decimal form.
    return [[(np.float32(value), token) for value, token, _ in step] for step in steps]


def refusal(sent):
    reply = sent.result()
    assert reply.status_code >= 500, reply.text
    return reply.text
