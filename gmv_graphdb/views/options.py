"""Validates the options that select and limit views."""

from numbers import Integral
from typing import NamedTuple

from gmv_graphdb.errors import InvalidInput

STRATEGIES = ("gvsel", "forgetting", "random")


class MatchOptions(NamedTuple):
    min_rounds: int | None = None
    k: int | None = None
    select: str = "gvsel"
    seed: int | None = None

    @classmethod
    def from_arguments(
        cls, min_rounds: int | None, k: object, select: object, seed: object
    ) -> "MatchOptions":
        """Validate `k`, `select` and `seed`. `min_rounds` is validated once the model's rounds are known."""
        if not isinstance(select, str) or select not in STRATEGIES:
            raise InvalidInput(f"select must be one of {', '.join(STRATEGIES)}, not {select!r}.")
        if k is None and select != "gvsel":
            raise InvalidInput(f"select={select!r} selects k views, so it needs k. Pass a k of 1 or more.")
        return cls(
            min_rounds,
            None if k is None else validate_integer("k", k, 1),
            select,
            None if seed is None else validate_integer("seed", seed, 0),
        )

    @property
    def variant(self) -> str:
        """The name of such queries in a trace."""
        selection = "all" if self.k is None else f"{self.select} k={self.k}"
        return (
            f"{selection} exact" if self.min_rounds is None else f"{selection} min_rounds={self.min_rounds}"
        )


def validate_integer(
    name: str, value: object, minimum: int, maximum: int | None = None, hint: str = ""
) -> int:
    """Return the argument `name` as an int. Raise, with `hint`, if `value` is not within the limits."""
    number = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
    if number is None or number < minimum or (maximum is not None and number > maximum):
        allowed = f"{minimum} or more" if maximum is None else f"from {minimum} to {maximum}"
        raise InvalidInput(f"{name} must be an integer, {allowed}{hint}, not {value!r}.")
    return number
