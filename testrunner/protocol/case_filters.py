"""The filters that choose a process's cases. An order lists them, and each works on what the one before left.

`worker/case_choice.py` applies them. They come in the order in which they are defined here.
"""

from testrunner.protocol.messages import message


@message
class Shuffle:
    """Put the cases in a random order. Those of one class stay together."""

    seed: int


@message
class Select:
    """Keep these ids, each with all the cases below it."""

    ids: list[str]


@message
class After:
    """Bring back the cases at these places, which are written as in `protocol/places.py`."""

    places: str


@message
class Deselect:
    ids: list[str]


@message
class InPiece:
    """Keep one shard's piece of a module: the named cases or, for the `rest`, all the others."""

    names: list[str]
    rest: bool
    whole_classes: bool  # the names are those of classes


@message
class Remaining:
    """Keep the cases that an earlier attempt left without a verdict."""

    places: dict[str, int]  # case id -> its index in the earlier collection
    total: int  # the size of that collection


@message
class First:
    count: int


@message
class Share:
    """Offer the unstarted cases to a helper. A helper first takes its own cases from another attempt."""

    claim: str  # the file in which this process offers its unstarted cases
    whole_classes: bool
    helps: str = ""  # the claim to take cases from
    cut: int = 0  # the index of the first case to take


CaseFilter = Shuffle | Select | After | Deselect | InPiece | Remaining | First | Share
