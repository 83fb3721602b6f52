"""`gmv db`: the local Neo4j."""

import os
from pathlib import Path

import click

from gmv_graphdb.store.server.local import DATABASE, USER, LocalServer

_home_option = click.option(
    "--home",
    "server",
    metavar="DIR",
    callback=lambda _context, _option, home: LocalServer(home),
    help="The directory of the server's data. Default: GMV_HOME, else your data directory.",
)
_file_argument = click.argument("file", type=click.Path(dir_okay=False, path_type=Path))


@click.group()
def command() -> None:
    """Manage the local Neo4j. It starts and stops automatically unless `start` has pinned it."""


@command.command("start")
@_home_option
def start_server(server: LocalServer) -> None:
    """Start the server, and keep it running until `gmv db stop`."""
    server.start()
    _print_status(server)


@command.command("status")
@_home_option
def show_status(server: LocalServer) -> None:
    """Show whether the server is running, and its connection details."""
    _print_status(server)


@command.command("stop")
@_home_option
def stop_server(server: LocalServer) -> None:
    """Stop the server now. Its data is kept."""
    status = server.get_status()
    server.stop()
    if status.pid is None:
        click.echo("The local Neo4j was already stopped.")
    else:
        client_note = f" {status.client_count} client(s) were using it." if status.client_count else ""
        click.echo(f"The local Neo4j is stopped.{client_note}")


@command.command("backup")
@_file_argument
@_home_option
@click.option("--replace", is_flag=True, help="Overwrite FILE if it exists.")
def back_up_database(file: Path, server: LocalServer, replace: bool) -> None:
    """Write the database to FILE, as a Neo4j dump."""
    from gmv_graphdb.store.server import backup

    backup.create_backup(server, file, replace=replace)
    click.echo(f"Backed up {server.home} to {file}.")


@command.command("restore")
@_file_argument
@_home_option
@click.option("--replace", is_flag=True, help="Delete the server's current data.")
def restore_database(file: Path, server: LocalServer, replace: bool) -> None:
    """Load the backup in FILE as the server's database."""
    from gmv_graphdb.store.server import backup

    backup.restore_backup(server, file, replace=replace)
    click.echo(f"Restored {file} to {server.home}.")


def _print_status(server: LocalServer) -> None:
    status = server.get_status()
    fields: dict[str, object] = {}
    if status.pid is None:
        click.echo("The local Neo4j is stopped. `gmv db start` starts it.")
    else:
        until = "`gmv db stop`" if status.pinned else "its last client disconnects"
        click.echo(f"The local Neo4j is running, until {until}.")
        fields = {
            "URI": status.uri,
            "User": USER,
            "Password file": server.process.password_file,
            "Database": DATABASE,
            "Process": status.pid,
            "Clients": status.client_count,
            "Log": server.process.log_file,
        }
    if series := server.process.read_series():
        fields["Neo4j series"] = series
    for name, value in (fields | {"Home": server.home}).items():
        click.echo(f"  {name + ':':<15}{value}")
    if os.environ.get("NEO4J_URI"):
        click.echo("NEO4J_URI is set, so gmv uses that server and not this one.")
