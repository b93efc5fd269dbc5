"""A message arrives with its types."""

import socket

from testrunner.protocol import messages
from testrunner.protocol.case_filters import Remaining, Select
from testrunner.protocol.requests import Kill, Order


def test_nested_messages_arrive_one_at_a_time():
    ours, theirs = socket.socketpair()
    filters = [Select(["a\n\udcff"]), Remaining({"a": 1}, 2)]
    with ours:
        messages.send(ours, Order("pytest", "", cases=filters, env={"kind": "Kill"}))
        messages.send(ours, Kill())
    with theirs:
        order = messages.receive(theirs)
        assert (order.case_filter(Select).ids, order.case_filter(Remaining).places) == (
            ["a\n\udcff"],
            {"a": 1},
        )
        assert order.env == {"kind": "Kill"}
        assert isinstance(messages.receive(theirs), Kill)
        assert messages.receive(theirs) is None
