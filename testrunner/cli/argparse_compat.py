"""Listing a parser's arguments through argparse's private `_actions`. If that is gone, the list is empty."""

import argparse


def actions(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return list(getattr(parser, "_actions", ()))


def flags(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {flag: action for action in actions(parser) for flag in action.option_strings}
