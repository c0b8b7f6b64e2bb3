"""`lineal credit`: where a stored trajectory's credit went."""

import click

from lineal.cli.output import json_option, print_json, say


@click.command()
@click.argument("trajectory_id", type=int)
@click.option("--full", is_flag=True, help="Show every line.")
@click.option("--atif", is_flag=True, help="Print the trajectory as ATIF, with its credit.")
@json_option
def credit(trajectory_id: int, full: bool, atif: bool, as_json: bool) -> None:
    """Show a stored trajectory: its steps, its graph, each q(c) with the lines behind it, and the weights.

    The view command_credit lists the ids.
    """
    from lineal.cli.credit_view import credit_json, print_credit
    from lineal.lineage.depgpo.atif import to_atif
    from lineal.lineage.depgpo.stored import load_trajectory

    found = load_trajectory(trajectory_id)
    trajectory, judged, group = found.trajectory, found.judged, found.group
    shown = (trajectory.evidence, judged.credit, judged.weights, trajectory.reward, trajectory.error)
    if atif:
        print_json(to_atif(found))
    elif as_json:
        place = {"experiment": found.round.experiment, "round": found.round.number, "split": group.split}
        course = {"endings": [step.outcome for step in trajectory.steps], "ending": trajectory.ending}
        more = {"trajectory_id": found.id, "task": group.name, "advantages": judged.advantages}
        print_json(credit_json(*shown) | place | course | more)
    else:
        say(f"{found.round.experiment}, round {found.round.number}, {group.split} task {group.name}", "bold")
        say(f"{trajectory.evidence.instruction}\n")
        print_credit(*shown, full=full)
        say(f"Ending: {trajectory.ending.replace('_', ' ')}.")
        if judged.advantages:
            say("Advantages by step: " + ", ".join(f"{value:z.3f}" for value in judged.advantages))
    if not found.replays:
        click.echo(
            "Warning: the evidence no longer gives this credit. `lineal replay` names the rows.", err=True
        )
