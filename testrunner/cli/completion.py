"""The `completion` command: scripts for bash, zsh and fish, and the candidates that they ask for."""

import argparse
import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from testrunner.cli import COMMANDS, argparse_compat
from testrunner.cli.options import Parser
from testrunner.errors import ExitCode
from testrunner.project import config, test_files

ASK = "--candidates"  # followed by the words after the program's name, the unfinished one last
SELECTOR_METAVARS = ("SELECTOR", "S")
MOST_FOLDERS = 10_000
PARSERS = {
    (): "options.run_parser",
    ("watch",): "options.run_parser",
    ("diagnose",): "diagnose.diagnose_parser",
    ("plan",): "plan.plan_parser",
    ("merge",): "merge.merge_parser",
    ("why",): "options.run_parser",
    ("stats",): "stats.stats_parser",
    ("stats", "import"): "stats_import.import_parser",
    ("completion",): "completion.completion_parser",
}
# Where there is no candidate, each shell falls back to file names.
SCRIPTS = {
    "bash": f"""_testrunner() {{
    local candidate
    COMPREPLY=()
    while IFS= read -r candidate; do
        COMPREPLY+=("$(printf %q "$candidate")")
    done < <("${{COMP_WORDS[0]}}" completion {ASK} "${{COMP_WORDS[@]:1:COMP_CWORD}}" 2>/dev/null)
    [[ $COMPREPLY == */ ]] && compopt -o nospace 2>/dev/null
}}
complete -o default -F _testrunner testrunner run_tests.py
""",
    "zsh": f"""_testrunner() {{
    local -a found
    found=(${{(f)"$("${{words[1]}}" completion {ASK} "${{(@Q)words[2,CURRENT]}}" 2>/dev/null)"}})
    compadd -S '' -- ${{(M)found:#*/}}
    compadd -- ${{found:#*/}}
    (( $#found )) || _files
}}
compdef _testrunner testrunner run_tests.py
""",
    "fish": f"""function __testrunner
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    $words[1] completion {ASK} $words[2..] "$current" 2>/dev/null
end
complete -c testrunner -c run_tests.py -a '(__testrunner)'
""",
}


def completion_parser() -> Parser:
    parser = Parser(
        prog="testrunner completion",
        description="Print a script that completes commands, flags and module names. To load it:\n\n"
        '  bash  eval "$(testrunner completion bash)"\n'
        '  zsh   eval "$(testrunner completion zsh)"    (after compinit)\n'
        "  fish  testrunner completion fish | source",
    )
    parser.add_argument("shell", choices=list(SCRIPTS))
    return parser


def main(arguments: list[str]) -> int:
    if arguments[:1] == [ASK]:
        *before, word = arguments[1:] or [""]
        found = {each for each in _candidates(before, word) if each.startswith(word) and each.isprintable()}
        print("".join(f"{each}\n" for each in sorted(found)), end="")
    else:
        print(SCRIPTS[completion_parser().parse_args(arguments).shell], end="")
    return ExitCode.PASSED


def _candidates(before: Sequence[str], word: str) -> Iterator[str]:
    if "--" in before:
        return
    parser, rest = _parser_for(before)
    if word.startswith("-"):
        yield from (
            flag for flag, action in argparse_compat.flags(parser).items() if action.help != argparse.SUPPRESS
        )
        return
    if not before:
        yield from COMMANDS
    for action in _open_actions(parser, rest):
        yield from action.choices or ()
        if action.metavar in SELECTOR_METAVARS:
            yield from _module_names(word)


def _parser_for(words: Sequence[str]) -> tuple[argparse.ArgumentParser, Sequence[str]]:
    """The parser of the command that the words name, and the words that it gets."""
    command = max((key for key in PARSERS if tuple(words[: len(key)]) == key), key=len)
    module, _, function = PARSERS[command].partition(".")
    parser: Parser = getattr(importlib.import_module(f"testrunner.cli.{module}"), function)()
    rest = words[len(command) :]
    for action in argparse_compat.actions(parser):
        if isinstance(action.choices, dict) and rest and rest[0] in action.choices:
            return action.choices[rest[0]], rest[1:]
    return parser, rest


def _open_actions(parser: argparse.ArgumentParser, words: Sequence[str]) -> list[argparse.Action]:
    """Return what the next word may belong to: the last flag if it wants a value, else the positionals."""
    for given, word in enumerate(reversed(words)):
        if flag := argparse_compat.flags(parser).get(word):
            if flag.nargs == "+" or given < (flag.nargs if isinstance(flag.nargs, int) else 1):
                return [flag]
            break
    return [action for action in argparse_compat.actions(parser) if not action.option_strings]


def _module_names(word: str) -> Iterator[str]:
    """Yield each test file's name, and its relative path up to the next slash: `tests/` for the word `te`."""
    for path in test_files.under(config.find_root(Path.cwd()), MOST_FOLDERS):
        if word:
            yield path.stem
        relative = Path(os.path.relpath(path)).as_posix()
        folder, slash, _ = relative[len(word) :].partition("/")
        if word or not relative.startswith("../"):
            yield relative[: len(word)] + folder + slash
