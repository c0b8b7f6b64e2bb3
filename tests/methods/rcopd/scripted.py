"""Chains whose student and diagnoser follow a script. A token is one character."""

import json

from lineal.methods.needs import Answered, settle
from lineal.methods.rcopd.chains import Continue, Diagnose, Opening, Repair, Segment, Tokenise, run_chain
from lineal.methods.rcopd.problems import Problem
from lineal.methods.rcopd.settings import DistillationSettings
from lineal.methods.rcopd.steps import split_steps

PROMPT, REFERENCE, FAULT, PREFIX = (1, 2), (3, 3, 3), (4, 4, 4, 4), (5, 5, 5, 5, 5)


def encode(text):
    return tuple(map(ord, text))


def decode(ids):
    return "".join(map(chr, ids))


def blame(first, last=None, repair="r", **more):
    fields = {"reason": "why", "goal": "what", "repair": repair, "path_to_anchor": "how"}
    return json.dumps({"first_step": first, "last_step": first if last is None else last, **fields, **more})


def chain(texts, replies=(), context=1000, **settings):
    """A text that ends in "!" is right, and "…" cut off.

    Steps are lines, and "#" is a token that ends one."""

    def write(need):
        ids = encode(texts[need.place])
        steps = split_steps(ids, lambda some: decode(some).replace("#", "#\n"), "\n")
        return Segment(
            need.kept_ids,
            0,
            ids,
            (),
            "length" if texts[need.place].endswith("…") else "stop",
            steps,
            None,
            texts[need.place].endswith("!"),
        )

    def reply(need):
        found = replies[need.place]
        return found if isinstance(found, Answered) else Answered(found, None)

    providers = {
        Continue: lambda needs: [write(need) for _, need in needs],
        Diagnose: lambda needs: [reply(need) for _, need in needs],
        Tokenise: lambda needs: [Repair(encode(need.text), FAULT, PREFIX) for _, need in needs],
    }
    opening = Opening(Problem("p", "s", "a"), PROMPT, REFERENCE, context)
    return settle([run_chain(opening, DistillationSettings(**settings), "\n")], providers)[0]


def worked_batch():
    """Ten tokens with a fault at 4 to 7, and eight with one at 2 to 3; five that stay wrong; one right."""
    return [
        chain(["aaa\nbb\nccc", "d\n#fffff", "!"], [blame(2, repair="rr"), blame(2, repair="rrr")]),
        chain(["wrong", "x", "y", "z"], [blame(1)] * 3),
        chain(["right!"]),
    ]
