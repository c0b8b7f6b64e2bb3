"""`lineal ui`."""

from contextlib import suppress

import click


@click.command("ui")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, any that is free.")
def ui_command(port: int) -> None:
    """Serve the lineage browser on 127.0.0.1 until Ctrl-C. `lineal up` leaves it running instead."""
    from lineal.web.app import listen, server
    from lineal.workspace.database import database, has_database

    with listen(port) as listening, suppress(KeyboardInterrupt):
        if has_database():
            database()
        ready = server()
        click.echo("http://{}:{}".format(*listening.getsockname()))
        ready.run([listening])
