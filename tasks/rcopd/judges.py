"""The two outside judges of a chain: the checker of answers, and the diagnoser."""

from collections.abc import Callable, Sequence
from typing import Any

from lineal.db.bulk import storable
from lineal.db.rounds import Round
from lineal.environments.problems.answers import check_boxes, checker_version
from lineal.environments.problems.dials import diagnose_exactly
from lineal.methods.errors import InputError, LinealError, Outage
from lineal.methods.needs import Answered, Ask
from lineal.methods.rcopd.chains import UNREACHABLE, Diagnose
from lineal.methods.rcopd.diagnoses import Diagnoser, diagnosis_request
from lineal.methods.rcopd.problems import Problem
from lineal.models.rcopd.student import Check
from lineal.recipes.components import component_identity, load_component
from lineal.recipes.rcopd import DiagnoserSettings, RCOPDRecipe
from lineal.tasks.chat_calls import chat_provider
from lineal.workspace.settings import masked


def _call(name: str, function: Callable[..., Any], *arguments: object) -> Any:
    """A fault in the user's function stops the run, since it is no verdict on the model."""
    try:
        return function(*arguments)
    except LinealError:
        raise
    except Exception as error:
        raise InputError(f"{name} raised {type(error).__name__}: {error}.") from None


def load_checker(name: str) -> Check:
    function = load_component(name, "checker", {"math": check_boxes})
    if name == "math":
        return check_boxes

    def verdict(reply: str, answer: str) -> bool:
        found = _call(f"The checker {name}", function, reply, answer)
        if found not in (True, False):
            raise InputError(f"The checker {name} must return True or False, not {found!r:.40}.")
        return bool(found)

    return lambda pairs: [verdict(*pair) for pair in pairs]


def checker_identity(name: str) -> str:
    load_checker(name)
    return checker_version() if name == "math" else f"{name} {component_identity(name, 'checker')}"


def load_diagnoser(kind: str) -> Diagnoser | None:
    """None for a chat model."""
    found: Diagnoser | None = load_component(kind, "diagnoser", {"chat": None, "exact": diagnose_exactly})
    return found


def diagnoser_name(settings: DiagnoserSettings) -> str:
    return settings.chat.model if settings.kind == "chat" and settings.chat else settings.kind


class Diagnosing:
    """Answers the `Diagnose` needs of a shard's chains. `problems` has each chain's."""

    def __init__(self, this: Round, recipe: RCOPDRecipe, problems: Sequence[Problem]) -> None:
        self._round = this
        self._recipe = recipe
        self._problems = problems
        self._errors_left = 0.0

    def __call__(self, needs: Sequence[tuple[int, Diagnose]]) -> Sequence[Answered]:
        wrong_attempts = sum(need.place == 0 for _, need in needs)
        self._errors_left += self._recipe.diagnoser.error_budget * wrong_attempts
        asked = [(self._problems[index], need.kept, need.steps) for index, need in needs]
        name = f"The diagnoser {self._recipe.diagnoser.kind}"
        if function := load_diagnoser(self._recipe.diagnoser.kind):
            replies = [_call(name, function, *one) for one in asked]
            if not all(isinstance(reply, str) for reply in replies):
                raise InputError(f"{name} must return JSON as text.")
            return [Answered(storable(reply), None) for reply in replies]
        requests = [diagnosis_request(self._recipe.prompts.diagnoser, *one) for one in asked]
        try:
            return self._ask(requests)
        except Outage:
            if self._errors_left < 1:
                raise
        return [self._ask_alone(request) for request in requests]  # Stored replies cost nothing.

    def _ask(self, requests: Sequence[Ask]) -> Sequence[Answered]:
        assert self._recipe.diagnoser.chat is not None
        provide = chat_provider(self._recipe.diagnoser.chat, "diagnoser", self._round.id, self._round.seed)
        return provide(list(enumerate(requests)))

    def _ask_alone(self, request: Ask) -> Answered:
        try:
            return self._ask([request])[0]
        except Outage as error:
            self._errors_left -= 1
            if self._errors_left < 0:
                raise
            return Answered(storable(masked(error)), UNREACHABLE)
