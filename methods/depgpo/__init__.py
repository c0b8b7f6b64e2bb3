"""DepGPO: credit along read-write dependencies (Li et al., arXiv:2610.03634)."""

from lineal.methods.registry import BuiltIn

METHOD = BuiltIn(
    place=2,
    recipe="lineal.recipes.depgpo:DepGPORecipe",
    commands={
        "Ask where it came from": {
            "import": (
                "cli.depgpo.importing",
                "Run other agents' trajectories again, and store their credit.",
            ),
            "credit": ("cli.depgpo.credit", "Show where a stored trajectory's credit went."),
            "audit": ("cli.depgpo.audit", "Check credit against runs with each step left out."),
        },
        "Use a checkpoint": {
            "eval": (
                "cli.depgpo.evaluation",
                "With --tasks: measure pass@k of a checkpoint, model or endpoint.",
            )
        },
        "Check inputs": {
            "trace": ("cli.depgpo.trace", "Run given steps on a terminal task and show their credit."),
            "tasks": ("cli.depgpo.tasks", "Check and prepare terminal tasks."),
        },
    },
    checks={
        "sandbox": "lineal.environments.terminal.sandbox.doctor:check_sandbox",
        "images": "lineal.environments.terminal.images.pulls:check_programs",
        "users": "lineal.environments.terminal.sandbox.doctor:check_users",
        "network": "lineal.environments.terminal.sandbox.doctor:check_network",
    },
    shown={
        "pass_at_1": ".1%",
        "test_pass_at_1": ".1%",
        "reward": ".3f",
        "recorded_reward": ".3f",
        "differing_share": ".0%",
        "flat_share": ".0%",
        "redistributed_share": ".0%",
    },
)
