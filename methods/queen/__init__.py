"""Queen: search distillation for chess explanations (Bhaskar, Cheng and Chen, arXiv:2610.03695)."""

from lineal.methods.registry import BuiltIn

METHOD = BuiltIn(
    place=1,
    recipe="lineal.recipes.queen:QueenRecipe",
    commands={
        "Ask where it came from": {"why": ("cli.queen.why", "Show how a training example was derived.")},
        "Use a checkpoint": {
            "explain": ("cli.queen.explain", "Get a checkpoint's move and explanation for a position."),
            "uci": ("cli.queen.explain", "Run a checkpoint as an engine for a chess GUI."),
            "eval": ("cli.queen.evaluation", "Measure a checkpoint's rating, no-mistake rates and prose."),
        },
        "Check inputs": {"positions": ("cli.queen.positions", "Show what the reader makes of a chess file.")},
    },
    checks={"stockfish": "lineal.environments.chess.stockfish:check_stockfish"},
    shown={
        "examples": ",.0f",
        "legal": ".1%",
        "no_mistake": ".1%",
        "line_no_mistake": ".1%",
    },
)
