"""Each way to install, from the committed tree, runs in a clean folder and environment.

Each compiles the crate. They share one target folder, seeded with this checkout's dependencies.
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT

UV = Path(sys.executable).with_name("uv")
URL = ROOT.as_uri()


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    subprocess.run(["cp", "-a", ROOT / "target/release", folder], check=True)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def build(target):
    # Or cargo would take the binary that is there for fresh, and compile nothing.
    for fingerprint in target.glob("release/.fingerprint/kvferry-*"):
        shutil.rmtree(fingerprint)
    env = {**os.environ, "CARGO_TARGET_DIR": str(target)}
    return lambda *command: subprocess.run(command, env=env, cwd=target, check=True)


def clean(folder, *command):
    """Runs in an empty folder, with one variable, which keeps UCX on loopback."""
    (empty := folder / "empty").mkdir(exist_ok=True)
    run = subprocess.run(
        command, env={"UCX_NET_DEVICES": "lo"}, cwd=empty, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def check_environment(folder):
    assert "loaded" in clean(folder, folder / "venv/bin/kvferry", "demo")
    script = "import kvferry, importlib.util as u; print(u.find_spec('kvferry.vllm').origin)"
    connector = Path(clean(folder, folder / "venv/bin/python", "-c", script).strip())
    assert connector.is_relative_to(folder)
    assert connector.parent.with_name("py.typed").exists()


def head():
    return subprocess.check_output(["git", "-C", ROOT, "rev-parse", "HEAD"], text=True).strip()


def test_cargo_install_from_git(build, tmp_path):
    where = ["--rev", head(), "--root", tmp_path]
    build("cargo", "install", "--locked", "--git", URL, *where, "kvferry")
    assert "loaded" in clean(tmp_path, tmp_path / "bin/kvferry", "demo")


def test_pip_install_from_git(build, tmp_path):
    build(sys.executable, "-m", "venv", tmp_path / "venv")
    build(tmp_path / "venv/bin/pip", "install", "--no-cache-dir", f"git+{URL}@{head()}")
    check_environment(tmp_path)


def test_the_wheel_and_its_nixl_extra(build, tmp_path):
    build(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    build(UV, "venv", "--python", sys.executable, tmp_path / "venv")
    # NIXL asks for gigabytes of torch, which only its Python API uses.
    (tmp_path / "no-torch.txt").write_text("torch; python_version < '3'")
    into = ["--python", tmp_path / "venv", "--override", tmp_path / "no-torch.txt"]
    build(UV, "pip", "install", *into, f"{wheel}[nixl]")
    check_environment(tmp_path)
    doctor = [tmp_path / "venv/bin/kvferry", "doctor", "--json", "--transport", "nixl"]
    assert json.loads(clean(tmp_path, *doctor))[0]["found"].startswith(str(tmp_path))


@pytest.mark.parametrize("engine", ["vllm==0.36.0", "sglang==0.5.23"])
def test_the_clients_dependencies_change_no_version_that_an_engine_wants(engine):
    def resolve(*requirements):
        flags = "--quiet --no-header --no-annotate --prerelease allow --only-binary :all:"
        command = [UV, "pip", "compile", *flags.split(), "--python", sys.executable, "-"]
        return set(
            subprocess.check_output(command, input="\n".join(requirements), text=True).split()
        )

    ours = [line for line in importlib.metadata.requires("kvferry") if "extra ==" not in line]
    assert {engine} < resolve(engine) <= resolve(engine, *ours)
