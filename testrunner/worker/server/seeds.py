"""Giving each job's random generators a state of their own, unless an import has seeded them."""

import random
from collections.abc import Callable
from sys import modules
from typing import Any

Find = Callable[[str], Any]  # gives a module, hidden or not

_torch_seed: int | None = None  # the random seed that torch chose when it was imported
random_is_seeded = False


def note_import(name: str) -> None:
    global _torch_seed
    if name == "torch" and (generator := _torch_generator(modules.get)):
        _torch_seed = generator.initial_seed()


def _torch_generator(find: Find) -> Any:
    return getattr(find("torch"), "default_generator", None)


def _numpy_generator(find: Find) -> Any:
    return getattr(find("numpy.random"), "get_bit_generator", lambda: None)()


def seeded(find: Find) -> set[str]:
    """Return which of "numpy" and "torch" have had their global generator seeded by an import."""
    numpy, torch = _numpy_generator(find), _torch_generator(find)
    answers = {
        "numpy": numpy and getattr(numpy, "seed_seq", None) is None,  # numpy.random.seed drops it
        "torch": torch and torch.initial_seed() != _torch_seed,
    }
    return {name for name, answer in answers.items() if answer}


def seeded_state() -> tuple[Any, ...]:
    """Return the state of the `random` module, or () if nobody has seeded it."""
    return random.getstate() if random_is_seeded else ()


def restore(state: tuple[Any, ...]) -> None:
    global random_is_seeded
    random_is_seeded = bool(state)
    random.setstate(state or random.Random().getstate())


def reseed(find: Find) -> None:
    kept = seeded(find)
    if "numpy" not in kept and (numpy := _numpy_generator(find)):
        numpy.state = type(numpy)().state
    if "torch" not in kept and (torch := _torch_generator(find)):
        torch.seed()
