"""Matches the installed Java runtimes with the Neo4j releases."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from glob import glob
from typing import NamedTuple

from gmv_graphdb.errors import Error
from gmv_graphdb.store.server.releases import RELEASES, Release

# Where package managers put the runtimes that are not the default one.
_SYSTEM_JAVA_HOMES = {
    "darwin": "/Library/Java/JavaVirtualMachines/*/Contents/Home",
    "win32": "C:/Program Files/Eclipse Adoptium/*",
}.get(sys.platform, "/usr/lib/jvm/*")


class Java(NamedTuple):
    executable: str
    version: int


def find_java(release: Release) -> Java:
    """Return the first Java that `release` supports, or else the oldest that is recent enough to run it."""
    unsupported = []
    for java in _discover_runtimes():
        if java.version in release.java_versions:
            return java
        unsupported.append(java)
    min_version = release.java_versions[0]
    if usable := [java for java in unsupported if java.version > min_version]:
        return min(usable, key=lambda java: java.version)
    problems = [f"{java.executable} is Java {java.version}" for java in unsupported]
    problem = ", ".join(problems) or "none that runs was found in JAVA_HOME or on the PATH"
    raise Error(
        f"The local Neo4j {release.series} needs Java {min_version} or later, and {problem}. "
        f"Install it with {_format_install_commands(min_version)}, set JAVA_HOME to one that you have, "
        "or set NEO4J_URI to use a server of your own."
    )


def select_default_release() -> Release:
    """Return the latest release that an installed Java can run. Raises `Error` if there is none."""
    for release in reversed(RELEASES[1:]):
        if any(java.version >= release.java_versions[0] for java in _discover_runtimes()):
            return release
    find_java(RELEASES[0])
    return RELEASES[0]


def _discover_runtimes() -> Iterator[Java]:
    """Yield the runtimes in JAVA_HOME, on the PATH and in the system's directory, in that order."""
    java_home = os.environ.get("JAVA_HOME")
    search_paths: list[str | None] = [os.path.join(java_home, "bin")] if java_home else []
    search_paths.append(None)
    search_paths += sorted(glob(f"{_SYSTEM_JAVA_HOMES}/bin"))
    seen = set()
    for search_path in search_paths:
        executable = shutil.which("java", path=search_path)
        if executable is None or os.path.realpath(executable) in seen:
            continue
        seen.add(os.path.realpath(executable))
        if version := _read_version(executable):
            yield Java(os.path.abspath(executable), version)


def _read_version(executable: str) -> int | None:
    try:
        banner = subprocess.run([executable, "-version"], capture_output=True, check=False).stderr
    except OSError:
        return None
    # Java 8 reports its version as 1.8.
    match = re.search(rb'version "(?:1\.)?(\d+)', banner)
    return int(match[1]) if match else None


def _format_install_commands(min_version: int) -> str:
    native_command = {
        "darwin": "brew install --cask temurin@21",
        "win32": "winget install EclipseAdoptium.Temurin.21.JRE",
    }.get(sys.platform, f"sudo apt install openjdk-{min_version}-jre-headless")
    return f"`{native_command}` or `conda install -c conda-forge openjdk`"
