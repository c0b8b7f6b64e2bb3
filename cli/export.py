"""`lineal export`."""

import click

from lineal.cli.output import json_option, print_result


class _ListingFormats(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from lineal.lineage.export import built_in_formats

        with formatter.section("Formats"):
            formatter.write_dl([(name, known.summary) for name, known in built_in_formats().items()])


@click.command("export", cls=_ListingFormats)
@click.argument("reference", metavar="EXP[@LABEL]")
@click.argument("path")
@click.option("--format", "kind", metavar="FORMAT", help="By default PATH's suffix.")
@click.option("--round", "number", type=int, metavar="N", help="The round. By default the head.")
@click.option("--branch", is_flag=True, help="Write the data of every round up to that one.")
@click.option("--force", is_flag=True, help="Replace the file if it exists. A folder is never replaced.")
@json_option
def export_command(
    reference: str, path: str, kind: str | None, number: int | None, branch: bool, force: bool, as_json: bool
) -> None:
    """Write a round's training data, or its checkpoint, to PATH."""
    from lineal.lineage.export import export

    done = export(reference, path, format=kind, round_number=number, whole_branch=branch, force=force)
    rounds = f"rounds 0 to {done.round_number}" if len(done.rounds) > 1 else f"round {done.round_number}"
    what = f"{done.count:,} {done.counted} of {rounds} (id {done.round_id}, {done.label})"
    print_result(done, f"Wrote {what} to {done.path}", as_json)
