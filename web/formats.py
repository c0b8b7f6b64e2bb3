"""How each metric is written. Every share is a percentage with one decimal."""

from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase

from lineal.methods.errors import InputError
from lineal.recipes.loading import recipe_class
from lineal.web.method import pages_of
from lineal.web.rendering import SHARE


class MetricFormats:
    """The formats of these methods' metrics. A method that cannot be loaded here adds none."""

    def __init__(self, methods: Iterable[str]) -> None:
        self.shown: dict[str, str] = {}
        """The metrics that sum up a round, as `Recipe.SHOWN` has them."""
        self.headlines: list[str] = []
        self._shares = ["*_share"]
        for method in dict.fromkeys(methods):
            with suppress(InputError):
                self.shown |= recipe_class(method).SHOWN
                self.headlines.append(recipe_class(method).HEADLINE)
                self._shares += getattr(pages_of(method), "SHARES", ())

    def of(self, metric: str) -> str:
        name = metric.rpartition("/")[2]
        form = self.shown.get(name, ",.3g")
        is_share = form.endswith("%") or any(fnmatchcase(name, pattern) for pattern in self._shares)
        return SHARE if is_share else form
