"""RC-OPD: distilling from repaired attempts (Shen et al., arXiv:2610.03515)."""

from lineal.methods.registry import BuiltIn

METHOD = BuiltIn(
    place=3,
    recipe="lineal.recipes.rcopd:RCOPDRecipe",
    commands={
        "Ask where it came from": {
            "why": ("cli.rcopd.why", "With --chain: show an attempt, its repairs and what they taught.")
        }
    },
    checks={},
    shown={
        "accuracy": ".1%",
        "test_accuracy": ".1%",
        "correct_share": ".0%",
        "fallback_share": ".0%",
    },
)
