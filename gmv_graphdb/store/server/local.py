"""One local server for each home, shared by every process that uses it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from gmv_graphdb.errors import Error, QueryFailed, ServerUnavailable
from gmv_graphdb.store.address import Address
from gmv_graphdb.store.server.process import ServerProcess
from gmv_graphdb.store.server.settings import HOST, read_user_settings

USER = "neo4j"
DATABASE = "neo4j"


@dataclass(frozen=True)
class ServerStatus:
    """`pid` and `uri` are None unless the server is running."""

    pid: int | None
    uri: str | None
    pinned: bool
    client_count: int


class LocalServer:
    """Runs from the first `attach_client` to the last `detach_client`, or from `start` to `stop`.

    Each client holds a lock on a file of its own. The operating system releases the locks of a killed
    process, so the number of held locks is the number of clients.
    """

    def __init__(self, home: str | os.PathLike[str] | None = None) -> None:
        if home is None:
            home = os.environ.get("GMV_HOME") or platformdirs.user_data_dir("gmv-graphdb", appauthor=False)
        if not isinstance(home, str | os.PathLike) or home == "":
            raise Error(f"home must be the path of a directory, not {home!r}.")
        self.home = Path(home).expanduser().resolve()
        # A subdirectory, so that any directory can be a home without its files being modified.
        self.directory = self.home / "gmv-server"
        self.process = ServerProcess(self.directory)
        self._clients_directory = self.directory / "clients"
        self._pin_file = self.directory / "pinned"
        self._lease: tuple[int, FileLock] | None = None

    def attach_client(self) -> Address:
        """Start the server if it is not running, and keep it running until `detach_client`."""
        with self._lock_home():
            self._ensure_running()
            lease = FileLock(self._clients_directory / uuid.uuid4().hex, thread_local=False)
            lease.acquire()
            self._lease = (os.getpid(), lease)
            return self._get_address()

    def detach_client(self) -> None:
        """Release this client's lock, and stop the server if it is unpinned and has no other client."""
        if self._lease is None:
            return
        (owner_pid, lease), self._lease = self._lease, None
        if owner_pid != os.getpid():
            return
        lease.release()
        if not self.directory.exists():
            # A temporary home was deleted before its server had stopped.
            self.process.terminate()
            return
        with self._lock_home():
            self._terminate_if_unused()

    def start(self) -> Address:
        """Start the server if it is not running, and keep it running until `stop`."""
        with self._lock_home():
            self._ensure_running()
            self._pin_file.touch()
            return self._get_address()

    def stop(self) -> None:
        """Stop the server, even if it has clients."""
        if not self.directory.exists():
            self.process.terminate()
            return
        with self._lock_home():
            self._pin_file.unlink(missing_ok=True)
            self.process.terminate()

    def get_status(self) -> ServerStatus:
        if self.directory.exists():
            with self._lock_home():
                if processes := self.process.find_processes():
                    return ServerStatus(
                        processes[-1].pid, self._get_uri(), self._pin_file.exists(), self._count_clients()
                    )
        return ServerStatus(None, None, False, 0)

    @contextmanager
    def keep_stopped(self) -> Iterator[None]:
        """Keep the server stopped inside the context. A pinned server is restarted on exit."""
        with self._lock_home():
            is_running = bool(self.process.find_processes())
            if is_running and (client_count := self._count_clients()):
                raise Error(
                    f"The local Neo4j must stop for this, and {client_count} client(s) are using it. "
                    "Let them finish, or disconnect them with `gmv db stop`."
                )
            pinned = is_running and self._pin_file.exists()
            self.process.terminate()
            try:
                yield
            finally:
                if pinned:
                    self._ensure_running()
                    self._pin_file.touch()

    @contextmanager
    def _lock_home(self) -> Iterator[None]:
        """Hold the lock that serialises starting, stopping and attaching, across processes."""
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._clients_directory.mkdir(exist_ok=True)
            with FileLock(self.directory / "lock"):
                yield
        except OSError as error:
            raise Error(
                f"Can't use {self.home} as the local server's home: {error}. "
                "Set GMV_HOME, or home=, to a writable directory with free disk space."
            ) from error

    def _count_clients(self) -> int:
        """Count the held client locks and delete the stale ones. The caller must hold `_lock_home`."""
        count = 0
        for path in self._clients_directory.iterdir():
            try:
                with FileLock(path, blocking=False):
                    pass
            except Timeout:
                count += 1
            else:
                with suppress(OSError):
                    path.unlink()
        return count

    def _ensure_running(self) -> None:
        try:
            processes = self.process.find_processes()
            if processes and not self.process.port:
                # The home was deleted with its data while the server was running.
                self.process.terminate()
                processes = []
            if processes:
                self.process.wait_until_listening(processes)
            else:
                # A pin applies only to the process that was running when it was set.
                self._pin_file.unlink(missing_ok=True)
                self._launch_and_recover()
        except BaseException:
            self._terminate_if_unused()
            raise

    def _launch_and_recover(self) -> None:
        """Launch the server. After a crash, wait while it rebuilds the indexes since the last checkpoint.

        A read-only database refuses to start until they are rebuilt, which takes one writable run.
        """
        process = self.process
        has_crashed = process.dirty_file.exists()
        may_be_read_only = bool(read_user_settings(process.settings_file).read_only_settings)
        process.wait_until_listening(process.launch())
        if (has_crashed or may_be_read_only) and not self._await_indexes(process.port) and may_be_read_only:
            process.terminate()
            with process.run_privately() as port:
                self._await_indexes(port)
            process.wait_until_listening(process.launch())

    def _await_indexes(self, port: int) -> bool:
        """Wait until the server on `port` has built its indexes. Return whether its database is available."""
        # The driver is slow to import, and `gmv db` does not otherwise need it.
        from gmv_graphdb.store.connection import Connection

        try:
            # A user's failed index must not prevent the start.
            with suppress(QueryFailed), closing(Connection(self._get_address(port))) as connection:
                connection.read("schema/await_all")
        except ServerUnavailable:
            return False
        return True

    def _terminate_if_unused(self) -> None:
        if not self._count_clients() and not self._pin_file.exists():
            self.process.terminate()

    def _get_uri(self, port: int | None = None) -> str:
        return f"bolt://{HOST}:{port or self.process.port}"

    def _get_address(self, port: int | None = None) -> Address:
        password = self.process.password_file.read_text(encoding="ascii").strip()
        return Address(self._get_uri(port), (USER, password), DATABASE)
