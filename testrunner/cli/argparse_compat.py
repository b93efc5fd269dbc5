"""Listing the arguments of a parser, for which argparse has no public name. Without it, nothing is suggested."""

import argparse


def actions(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return list(getattr(parser, "_actions", ()))


def flags(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {flag: action for action in actions(parser) for flag in action.option_strings}
