"""Giving each job's random generators a state of their own, unless an import has seeded them.

That state comes from the job's seed, so a rerun draws the same numbers.
"""

import marshal
import random
import zlib
from collections.abc import Callable
from functools import partial
from sys import modules
from typing import Any

from testrunner.protocol.requests import GENERATOR, Order
from testrunner.worker.after_import import after_import

Find = Callable[[str], Any]  # gives a module, hidden or not

_torch_seed: int | None = None  # the random seed that torch chose when it was imported
random_is_seeded = False
_source: str | None = None  # of the states that this process gives. None for the system's randomness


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
    random.setstate(state or _chance("random").getstate())


def reseed(find: Find) -> None:
    restore_states(find, dict.fromkeys({"numpy", "torch"} - seeded(find)))


def begin(order: Order, find: Find) -> None:
    """Seed what is unseeded for this order, and each library that the job imports later."""
    global _source
    _source = None if order.seed is None else f"{order.seed} {order.kind} {order.rank}"
    if not random_is_seeded:
        restore(())
    reseed(find)
    for name, module in {"numpy": "numpy.random", "torch": "torch"}.items():
        if order.seed is not None and not find(module):
            after_import(module, find, partial(_seed_imported, name))


def _seed_imported(name: str, _: object) -> None:
    restore_states(modules.get, {name: None})


def _chance(name: str) -> random.Random:
    return random.Random(_source and f"{_source} {name}")


def digests() -> tuple[tuple[str, str], ...]:
    """A short digest of the state of each global generator that the job has imported."""
    numpy, torch = _numpy_generator(modules.get), _torch_generator(modules.get)
    states = {
        "random": random.getstate(),
        "numpy": numpy and _plain(numpy.state),
        "torch": torch and torch.get_state().tolist(),
    }
    return tuple(
        (GENERATOR + name, str(zlib.crc32(marshal.dumps(state, 2))))
        for name, state in states.items()
        if state
    )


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
            numpy.state = state or type(numpy)(_chance(name).getrandbits(128)).state
        elif name == "torch" and (generator := _torch_generator(find)):
            if state:
                generator.set_state(find("torch").ByteTensor(state))
            else:
                _torch_seed = generator.manual_seed(_chance(name).getrandbits(63)).initial_seed()


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
