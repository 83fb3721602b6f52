"""Installs this checkout into .venv, on the Python of .python-version, and runs a program there.

Any Python from 3.8 may run this module, so it uses only the standard library of that version.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
# uv chooses the Python of .venv, so it can't be installed there.
UV_VENV = ROOT / ".venv-uv"
NETWORK_REMEDY = "Check the network and the free disk space, then run this again."


def run_program(extra: str, program: str, *arguments: str) -> NoReturn:
    """Run `program` of .venv in the checkout, with `extra` installed, and exit with its status."""
    try:
        install_project(extra)
        executable = get_executable(VENV, program)
        environment = {**os.environ, "PATH": f"{executable.parent}{os.pathsep}{os.environ.get('PATH', '')}"}
        sys.exit(subprocess.call([str(executable), *arguments], cwd=ROOT, env=environment))
    except KeyboardInterrupt:
        sys.exit(130)


def install_project(extra: str) -> None:
    """Install the checkout with `extra` into .venv, unless that installation is current."""
    version = (ROOT / ".python-version").read_text(encoding="ascii").strip()
    installed_version = get_venv_version(VENV)
    stamp = VENV / f"installed-{extra}"
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if installed_version == version and stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing into {VENV}. The first time, this downloads PyTorch.", file=sys.stderr)
    uv = install_uv()
    if installed_version != version:
        create_venv(uv, version)
    # Without bytecode, importing torch is several times slower wherever Python may not write its own.
    options = ["--quiet", "--compile-bytecode", "--python", str(get_executable(VENV, "python"))]
    run_step([uv, "pip", "install", *options, "--editable", f".[{extra}]"])
    stamp.write_text(digest)


def install_uv() -> str:
    """Return the path of uv, which downloads in parallel and links PyTorch's gigabytes from its cache."""
    python = str(get_executable(UV_VENV, "python"))
    uv = get_executable(UV_VENV, "uv")
    if get_venv_version(UV_VENV) is None or not uv.exists():
        remedy = "On Debian and Ubuntu: sudo apt install python3-venv"
        run_step([sys.executable, "-m", "venv", "--clear", str(UV_VENV)], remedy)
        run_step([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "uv"])
    # uv does not read pip's configuration, where a company's mirror is usually named.
    configured_url = read_output([python, "-m", "pip", "config", "get", "global.index-url"])
    index_url = os.environ.get("PIP_INDEX_URL") or configured_url
    if index_url:
        os.environ.setdefault("UV_DEFAULT_INDEX", index_url)
    return str(uv)


def create_venv(uv: str, version: str) -> None:
    """Create .venv on Python `version`. An existing one is renamed: it may hold the user's own packages."""
    python = find_python(uv, version) or download_python(uv, version)
    if VENV.exists() or VENV.is_symlink():
        backup = Path(tempfile.mkdtemp(prefix=".venv-old-", dir=ROOT)) / VENV.name
        VENV.rename(backup)
        print(f"{VENV} did not run Python {version}, and was moved to {backup}.", file=sys.stderr)
    run_step([uv, "venv", "--quiet", "--seed", "--python", python, str(VENV)])


def find_python(uv: str, version: str) -> str | None:
    """Return an installed Python `version`: this one, or one known to the PATH, pyenv or uv."""
    if f"{sys.version_info.major}.{sys.version_info.minor}" == version:
        return sys.executable
    # A pyenv shim exports the version that it started, which would hide the others from uv.
    environment = {**os.environ, "PYENV_VERSION": version}
    return read_output([uv, "python", "find", "--system", "--no-project", version], environment)


def download_python(uv: str, version: str) -> str:
    """Download Python `version` with uv or, where its host is unreachable, from conda-forge."""
    print(f"Python {version} was not found, so it is being downloaded.", file=sys.stderr)
    # --no-bin leaves the user's PATH as it is.
    subprocess.call([uv, "python", "install", "--quiet", "--no-bin", "--no-registry", version], cwd=ROOT)
    python = find_python(uv, version)
    if python:
        return python
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    remedy = (
        f"Python {version} was not found and could not be downloaded. Install it on the PATH and run this "
        'again, or run `pip install ".[chem]"` in an environment of Python 3.12 or later.'
    )
    if conda is None:
        sys.exit(remedy)
    print(f"Downloading it from conda-forge with {conda}.", file=sys.stderr)
    prefix = ROOT / f".venv-python{version}"
    options = ["--yes", "--quiet", "--prefix", str(prefix), "--override-channels", "-c", "conda-forge"]
    run_step([conda, "create", *options, f"python={version}"], remedy)
    return str(prefix / ("python.exe" if os.name == "nt" else "bin/python"))


def get_executable(venv: Path, name: str) -> Path:
    return venv / "Scripts" / f"{name}.exe" if os.name == "nt" else venv / "bin" / name


def get_venv_version(venv: Path) -> str | None:
    """Return the version of the Python in `venv`, such as "3.14", or None if it does not run."""
    code = "import sys; print(*sys.version_info[:2], sep='.')"
    return read_output([str(get_executable(venv, "python")), "-I", "-S", "-c", code])


def read_output(command: list[str], environment: dict[str, str] | None = None) -> str | None:
    """Return the standard output of `command`, or None if it fails."""
    try:
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(result.stdout).strip()


def run_step(command: list[str], remedy: str = NETWORK_REMEDY) -> None:
    """Run `command` in the checkout, and exit with `remedy` if it fails."""
    if subprocess.call(command, cwd=ROOT):
        sys.exit(f"The installation failed. {remedy}")
