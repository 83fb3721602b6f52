"""Install the last commit as users do, outside the checkout, and run the demo from each installation.

python scripts/check_installs.py [wheel] [git]

The wheel is installed on the latest supported Python, and the git URL on the oldest, with the oldest torch.
Needs git and a POSIX system. Run by root, the installations are used as the user "nobody".
"""

import os
import pwd
import subprocess
import sys
import tempfile
from pathlib import Path

from environment import ROOT, download_python, find_python, install_uv

DEMO = ["gmv", "demo", "--molecules", "400"]
MODEL = """
import torch
from torch_geometric.nn import GCN, global_add_pool

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gnn = GCN(9, 8, 2, 1)

    def forward(self, x, edge_index, batch):
        return global_add_pool(self.gnn(x.float(), edge_index), batch)
"""
PREDICT = ["gmv", "predict", "molecules.smi", "--features", "pyg", "--model", "net.py:Net"]
# Runs its arguments with the address of a Dask scheduler, whose worker has not imported gmv_graphdb.
WITH_SCHEDULER = """
import subprocess, sys
from distributed import LocalCluster
with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
    sys.exit(subprocess.call([*sys.argv[1:], "--scheduler", cluster.scheduler_address]))
"""


class Installation:
    """A read-only virtual environment of `python_version` and an empty home, both in `directory`."""

    def __init__(self, directory: Path, python_version: str) -> None:
        self.uv = install_uv()
        self.venv = directory / "an environment"
        self.home = directory / "a home"
        self.home.mkdir()
        python = find_python(self.uv, python_version) or download_python(self.uv, python_version)
        interpreter = Path(python).resolve()
        self.user_options = {}
        if os.geteuid() == 0 and all(parent.stat().st_mode & 0o001 for parent in interpreter.parents):
            nobody = pwd.getpwnam("nobody")
            self.user_options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.home, nobody.pw_uid, nobody.pw_gid)
        elif os.geteuid() == 0:
            print(f"Running as root, since other users can't execute {interpreter}.")
        self.run_uv("venv", "--python", interpreter, self.venv)

    def run_uv(self, *arguments: str | Path) -> None:
        subprocess.run([self.uv, "--quiet", *arguments], check=True)

    def install_packages(self, *requirements: str) -> None:
        self.set_directory_modes(0o755)
        self.run_uv("pip", "install", "--compile-bytecode", "--python", self.venv, *requirements)
        self.set_directory_modes(0o555)

    def set_directory_modes(self, mode: int) -> None:
        """Files keep their modes, since they are hard links into uv's cache."""
        for directory, _, _ in os.walk(self.venv):
            os.chmod(directory, mode)

    def run_program(self, program: str, *arguments: str, expect_failure: bool = False) -> str:
        """Run `program` of the environment, check its exit status, and return its output."""
        prefixes = ("XDG_", "GMV_HOME", "GMV_CACHE", "NEO4J_", "NUMBA_", "PYTHON")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
        result = subprocess.run(
            [self.venv / "bin" / program, *arguments],
            cwd=self.home,
            env=environment | {"HOME": str(self.home), "PATH": f"{self.venv / 'bin'}:{os.defpath}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **self.user_options,
        )
        is_expected = bool(result.returncode) == expect_failure and "Traceback" not in result.stdout
        command = " ".join([program, *("..." if "\n" in argument else argument for argument in arguments)])
        check_condition(is_expected, f"{command} {'fails' if expect_failure else 'runs'}", result.stdout)
        return result.stdout

    def read_kernel_timestamps(self) -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in self.home.rglob("*.nbc")}


def check_condition(condition: bool, description: str, output: str = "") -> None:
    if not condition:
        sys.exit(f"FAILED: {description}\n{output}")
    print(f"ok: {description}", flush=True)


def check_demo(installation: Installation) -> None:
    check_condition("view_exact" in installation.run_program(*DEMO), "the demo answers from views")


def check_user_model(installation: Installation) -> None:
    """Build PyG layers in a script, in the command and in a Dask worker."""
    (installation.home / "net.py").write_text(MODEL, encoding="utf-8")
    (installation.home / "molecules.smi").write_text("CCO\nc1ccccc1\nCC(=O)O\n", encoding="utf-8")
    for modules in ("gmv_graphdb, net", "net, gmv_graphdb"):
        installation.run_program("python", "-c", f"import {modules}; net.Net()")
    installation.run_program(*PREDICT, "-o", "local.csv")
    installation.run_program("python", "-c", WITH_SCHEDULER, *PREDICT, "-o", "dask.csv")
    local_rows = (installation.home / "local.csv").read_text(encoding="utf-8").splitlines()
    dask_rows = (installation.home / "dask.csv").read_text(encoding="utf-8").splitlines()
    check_condition(len(local_rows) == len(dask_rows) == 4, "both runs score every molecule")


def check_wheel(directory: Path, installation: Installation) -> None:
    clone = directory / "clone"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    # This builds the wheel from the source archive, so it checks both.
    installation.run_uv("build", "--python", installation.venv, "--out-dir", directory / "dist", clone)
    (wheel,) = (directory / "dist").glob("*.whl")
    installation.install_packages(f"gmv-graphdb @ {wheel.as_uri()}")
    (package,) = installation.venv.glob("lib/*/site-packages/gmv_graphdb")
    check_condition((package / "py.typed").exists(), "py.typed is shipped")
    shipped_count, query_count = (len(list(root.glob("cypher/**/*.cypher"))) for root in (package, clone))
    check_condition(shipped_count == query_count, f"all {query_count} queries are shipped")
    output = installation.run_program(*DEMO, expect_failure=True)
    check_condition("[chem]" in output, "a missing extra is named")
    installation.install_packages(f"gmv-graphdb[chem,cluster] @ {wheel.as_uri()}")
    check_demo(installation)
    timestamps = installation.read_kernel_timestamps()
    check_condition(bool(timestamps), "kernels are cached in the home")
    installation.run_program(*DEMO)
    check_condition(installation.read_kernel_timestamps() == timestamps, "the second run compiles nothing")
    check_user_model(installation)


def check_git_url(directory: Path, installation: Installation) -> None:
    installation.install_packages(f"gmv-graphdb[chem,cluster] @ git+{ROOT.as_uri()}", "torch==2.8.*")
    check_demo(installation)
    check_user_model(installation)


# Installation method: (check, Python version).
METHODS = {"wheel": (check_wheel, "3.15"), "git": (check_git_url, "3.12")}

if __name__ == "__main__":
    if unknown_methods := set(sys.argv[1:]) - set(METHODS):
        sys.exit(f"Unknown installation method {unknown_methods.pop()!r}. Use {' or '.join(METHODS)}.")
    for method in sys.argv[1:] or METHODS:
        run_checks, python_version = METHODS[method]
        print(f"From a {method} installation on Python {python_version}:", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            os.chmod(directory, 0o755)
            installation = Installation(Path(directory), python_version)
            run_checks(Path(directory), installation)
            status = installation.run_program("gmv", "db", "status")
            check_condition("is stopped" in status, "no server is left running")
