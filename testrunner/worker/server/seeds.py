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
    restore_states(find, dict.fromkeys({"numpy", "torch"} - seeded(find)))


def seeded_states(find: Find) -> dict[str, Any]:
    """The state of each global generator that has been seeded, in a form that can be compared."""
    names, states = seeded(find), dict[str, Any]()
    if random_is_seeded:
        states["random"] = seeded_state()
    if "numpy" in names:
        states["numpy"] = _plain(_numpy_generator(find).state)
    if "torch" in names:
        states["torch"] = _torch_generator(find).get_state().tolist()
    return states


def restore_states(find: Find, states: dict[str, Any]) -> None:
    """Give each generator its state from `seeded_states`, or for None a random one."""
    global _torch_seed
    for name, state in states.items():
        if name == "random":
            restore(state or ())
        elif name == "numpy" and (numpy := _numpy_generator(find)):
            numpy.state = state or type(numpy)().state
        elif name == "torch" and (generator := _torch_generator(find)):
            if state:
                generator.set_state(find("torch").ByteTensor(state))
            else:
                _torch_seed = generator.seed()


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
