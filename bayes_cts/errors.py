"""How bad input and missing optional packages are reported."""

import importlib
from collections.abc import Iterable
from numbers import Integral
from types import ModuleType


class InputError(ValueError):
    """The data or settings cannot be used. The message names the cause and the remedy."""


def examples(labels: Iterable[object], most: int = 5) -> str:
    """List a few labels for a message, and count the rest."""
    labels = list(labels)
    shown = ", ".join(repr(str(label)) for label in labels[:most]) or "none"
    return shown + (f" and {len(labels) - most} more" if len(labels) > most else "")


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"{name} must be one of {examples(choices, 30)}, not {value!r}.")


def require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_probability(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise InputError(f"{name} must lie between 0 and 1, not {value!r}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs the package {module}. In your clone of bayes_cts, run: pip install ".[{extra}]"'
        ) from error
