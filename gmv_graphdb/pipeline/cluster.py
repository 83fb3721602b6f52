"""Connect to a Dask cluster, and wait for its tasks with a timeout."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from threading import Event
from typing import TYPE_CHECKING

from gmv_graphdb.errors import Error
from gmv_graphdb.inference.user_code import describe_exception
from gmv_graphdb.pipeline.executors import ProcessCrashed

if TYPE_CHECKING:
    from distributed import Client

CONNECT_TIMEOUT = 5
FIRST_WORKER_TIMEOUT = 600  # A batch system may queue the workers.
REPLACEMENT_WORKER_TIMEOUT = 60
POLL_INTERVAL = 2


@contextmanager
def connect_cluster(address: str) -> Iterator[Client]:
    """Yield a Dask client, once the cluster has a worker."""
    try:
        from distributed import Client
    except ImportError:
        raise Error("--scheduler needs Dask. Install it with: pip install 'gmv-graphdb[cluster]'") from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise Error(
            f"Cannot reach a Dask scheduler at {address} ({describe_exception(error)}). "
            "Start one with `dask scheduler`, and give its address as tcp://HOST:8786."
        ) from error
    with client:
        try:
            _wait_for_worker(client, FIRST_WORKER_TIMEOUT)
            yield client
        except (CancelledError, OSError) as error:
            raise Error(
                f"The cluster failed: {describe_exception(error)}. Check its workers' logs."
            ) from error


def wait_for_result[Result](client: Client, future: Future[Result]) -> Result:
    """Return a task's result. Raise an `Error` if the last worker leaves and none replaces it in time."""
    from distributed import KilledWorker

    done = Event()
    future.add_done_callback(lambda _: done.set())
    while not done.wait(POLL_INTERVAL):
        _wait_for_worker(client, REPLACEMENT_WORKER_TIMEOUT)
    try:
        return future.result()
    except KilledWorker as error:
        raise ProcessCrashed(describe_exception(error)) from error


def _wait_for_worker(client: Client, timeout: float) -> None:
    if client.status != "running":
        raise ConnectionError("the connection to the scheduler was lost")
    if client.nthreads():
        return
    print(f"Waiting up to {timeout} s for a worker to join the cluster.", file=sys.stderr)
    try:
        client.wait_for_workers(1, timeout=timeout)
    except TimeoutError:
        raise Error(
            f"The cluster has had no worker for {timeout} s. Start one with `dask worker ADDRESS`, and run "
            "the command again."
        ) from None
