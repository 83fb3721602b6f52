"""The server's configuration: Neo4j settings and JVM options, from the defaults and from settings.conf."""

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from gmv_graphdb.errors import Error
from gmv_graphdb.store.server.releases import Release

HOST = "127.0.0.1"
_DEFAULT_MAX_HEAP_BYTES = 2 << 30
# With the default thresholds, the optimising compiler takes a third of a short run's CPU time, much of it for
# start-up and query planning. Code that runs for each row still reaches these higher ones.
BASE_JVM_OPTIONS = (
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:Tier4InvocationThreshold=60000",
    "-XX:Tier4MinInvocationThreshold=20000",
    "-XX:Tier4CompileThreshold=120000",
    "-XX:Tier4BackEdgeThreshold=120000",
)

# settings.conf may override these.
_DEFAULT_SETTINGS = {
    "db.tx_log.preallocate": "false",
    "db.tx_log.rotation.retention_policy": "keep_none",
    "db.tx_log.rotation.size": "64MiB",
    # A client times out on an unresponsive server after 15 s, not 120 s. Slow queries send keep-alives.
    "server.bolt.connection_keep_alive": "3s",
    "server.bolt.connection_keep_alive_probes": "5",
    "server.bolt.connection_keep_alive_streaming_scheduling_interval": "1s",
    "internal.dbms.bolt.netty_server_shutdown_quiet_period": "0",
}
TELEMETRY_SETTINGS = {"dbms.usage_report.enabled": "false", "client.allow_telemetry": "false"}
# One loopback port, authentication, and no outgoing connections. These can't be overridden.
_PRIVACY_SETTINGS = {
    "server.default_listen_address": HOST,
    "server.http.enabled": "false",
    "server.https.enabled": "false",
    "dbms.security.auth_enabled": "true",
    **TELEMETRY_SETTINGS,
}


@dataclass
class UserSettings:
    """The content of settings.conf. Neo4j leaves heap and JVM settings to its launcher, which we replace."""

    neo4j_settings: dict[str, str] = field(default_factory=dict)
    jvm_options: list[str] = field(default_factory=list)
    initial_heap_bytes: int = 0
    max_heap_bytes: int = 0

    @property
    def read_only_settings(self) -> list[str]:
        """The names of the settings that can make a database read-only."""
        return [name for name in self.neo4j_settings if name.endswith("read_only")]


def read_user_settings(path: Path) -> UserSettings:
    """Parse the `name=value` lines of `path`, which need not exist."""
    settings = UserSettings()
    if not path.exists():
        return settings
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    for line in map(str.strip, text.splitlines()):
        if not line or line.startswith("#"):
            continue
        name, _, value = map(str.strip, line.partition("="))
        source = f"{name} in {path}"
        # Neo4j also accepts the names of version 4, which start with "dbms.".
        match name:
            case "server.jvm.additional" | "dbms.jvm.additional":
                settings.jvm_options += _split_options(value, source)
            case "server.memory.heap.initial_size" | "dbms.memory.heap.initial_size":
                settings.initial_heap_bytes = _parse_heap_size(value, source)
            case "server.memory.heap.max_size" | "dbms.memory.heap.max_size":
                settings.max_heap_bytes = _parse_heap_size(value, source)
            case _:
                settings.neo4j_settings[name] = value
    return settings


def format_neo4j_conf(release: Release, port: int, user_settings: UserSettings) -> str:
    """Return the text of neo4j.conf for a server of `release` that listens on `port`."""
    settings = _DEFAULT_SETTINGS | release.default_settings | user_settings.neo4j_settings
    settings |= _PRIVACY_SETTINGS | release.privacy_settings
    settings["server.bolt.listen_address"] = f"{HOST}:{port}"
    lines = ["# Rewritten at every start. Put your own settings in ../settings.conf."]
    lines += [f"{name}={value}" for name, value in settings.items()]
    return "\n".join(lines) + "\n"


def build_jvm_options(user_settings: UserSettings) -> list[str]:
    """Return the server's JVM options. The JVM obeys the last -Xmx, so GMV_NEO4J_HEAP takes precedence."""
    initial_bytes = user_settings.initial_heap_bytes
    max_bytes = user_settings.max_heap_bytes or max(_DEFAULT_MAX_HEAP_BYTES, initial_bytes)
    options = [*BASE_JVM_OPTIONS, f"-Xmx{max_bytes >> 10}k"]
    if initial_bytes:
        options.append(f"-Xms{initial_bytes >> 10}k")
    options += user_settings.jvm_options
    if heap_size := os.environ.get("GMV_NEO4J_HEAP"):
        options.append(f"-Xmx{_parse_heap_size(heap_size, 'GMV_NEO4J_HEAP') >> 10}k")
    return options


def _parse_heap_size(text: str, source: str) -> int:
    """Return the byte count of a size such as "512m" or "1.5GiB". `source` names it in the error."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?", text.strip().lower())
    byte_count = int(float(match[1]) * 1024 ** ["", "k", "m", "g", "t"].index(match[2])) if match else 0
    # A smaller size is a forgotten unit.
    if byte_count < 1 << 20:
        raise Error(f"{source} is {text!r}. Use a size of at least 1m, such as 512m or 4g.")
    return byte_count


def _split_options(text: str, source: str) -> list[str]:
    """Split `text` at unquoted white space, and keep the backslashes of Windows paths."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.escape = ""
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError as error:
        raise Error(f"{source} has an unclosed quotation mark. Close it.") from error
