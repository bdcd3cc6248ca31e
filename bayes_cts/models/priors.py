"""Priors as plain named values, with one precedence: the user's, then learned, then the default."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayes_cts.errors import InputError, require_choice


@dataclass(frozen=True)
class Prior:
    """One setting of a model's priors: one of `choices`, or a number above `above` and below `below`."""

    default: Any
    meaning: str
    choices: Sequence[str] = ()
    above: float = 0.0
    below: float = np.inf
    zero_allowed: bool = False

    def check(self, name: str, value: Any) -> Any:
        if self.choices:
            require_choice(f"The prior {name}", value, self.choices)
            return value
        if isinstance(self.default, list):
            if np.ndim(value) != 1 or not np.isfinite(np.asarray(value, dtype=float)).all():
                raise InputError(f"The prior {name} must be a list of numbers, not {value!r}.")
            return [float(entry) for entry in value]
        number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else np.nan
        if not (self.above < number < self.below or (self.zero_allowed and number == 0)):
            least = "at least 0" if self.zero_allowed else f"above {self.above:g}"
            limits = least if self.below == np.inf else f"{least} and below {self.below:g}"
            wanted = "a finite number" if self.above == -np.inf else f"a number that is {limits}"
            raise InputError(f"The prior {name} must be {wanted}, not {value!r}.")
        return number


def check_priors(known: Mapping[str, Prior], given: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """The user's priors as plain data. A name alone stands for `{"preset": name}`."""
    if given is not None and not isinstance(given, str | Mapping):
        raise InputError(f"priors must be a dict of settings or the name of a preset, not {given!r}.")
    settings = {"preset": given} if isinstance(given, str) else dict(given or {})
    for name in settings:
        require_choice("The name of a prior", name, known)
    return {name: known[name].check(name, value) for name, value in settings.items()}


def prior_table(
    known: Mapping[str, Prior],
    defaults: Mapping[str, Any],
    learned: Mapping[str, Any],
    given: Mapping[str, Any],
) -> pd.DataFrame:
    """A row for each setting in `defaults`: its value, where that came from, and what it means."""
    layers = {"user": given, "learned": learned, "default": defaults}
    rows = {}
    for name in defaults:
        source = next(source for source, layer in layers.items() if name in layer)
        rows[name] = layers[source][name], source, known[name].meaning
    return pd.DataFrame(
        list(rows.values()), pd.Index(rows, name="prior"), ["value", "source", "meaning"], object
    )


def rounded(value: Any) -> Any:
    """Learned values keep few digits, so that another processor's rounding does not change them."""
    return (np.round(value, 3) + 0.0).tolist() if np.ndim(value) else float(f"{value:.3g}")
