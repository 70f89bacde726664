"""The man page and the shell completion, both made from the parser."""

import argparse
import shlex
from collections.abc import Iterator


def _verbs(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    [action] = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return {name: verb for name, verb in action.choices.items() if verb.description}


def _roff(text: str) -> str:
    return "\\&" + text.replace("\\", "\\e").replace("-", "\\-")


def _options(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if action.help and action.dest != "help":
            value = (
                "|".join(map(str, action.choices))
                if action.choices
                else action.metavar or action.dest.upper()
            )
            term = f"{', '.join(action.option_strings)} {value if action.nargs != 0 else ''}"
            yield from (".TP", f"\\fB{_roff(term.strip())}\\fR", _roff(action.help % vars(action)))


def man_page(parser: argparse.ArgumentParser) -> Iterator[str]:
    yield from (".TH ABUPDATE 1", ".SH NAME", "abupdate \\- image builder and A/B updater")
    yield from (".SH SYNOPSIS", "\\fBabupdate\\fR VERB [OPTIONS]")
    yield from (".SH DESCRIPTION", _roff(parser.description or ""), ".SH OPTIONS", *_options(parser))
    yield ".SH VERBS"
    for name, verb in _verbs(parser).items():
        usage = " ".join(verb.format_usage().split()[1:]).replace(" [-h]", "")
        yield from (f".SS {name}", _roff(f"{name}: {verb.description}."), ".PP", _roff(usage))
        yield from _options(verb)
    yield from (".SH EXIT STATUS", "0 for success, 1 for failure, 2 for wrong usage.")


def _cases(verb: str, parser: argparse.ArgumentParser, others: str = "") -> Iterator[str]:
    """What to offer, by the verb, the word before the cursor and the word at it. Nothing means files."""

    def offer(pattern: str, words: list[str]) -> str:
        return f"    {pattern}) words={shlex.quote(' '.join(words))} ;;"

    for action in parser._actions:
        if action.option_strings and action.nargs != 0:
            pattern = " | ".join(f"{verb}:{option}:*" for option in action.option_strings)
            yield offer(pattern, list(map(str, action.choices or ())))
    yield offer(f"{verb}:*:-*", [name for action in parser._actions for name in action.option_strings])
    if others:
        yield offer(f"{verb}:*", others.split())


def bash_completion(parser: argparse.ArgumentParser) -> Iterator[str]:
    yield from ("# shellcheck shell=bash", "_abupdate() {", "    local verb='' words=''")
    yield "    ((COMP_CWORD < 2)) || [[ ${COMP_WORDS[1]} == -* ]] || verb=${COMP_WORDS[1]}"
    yield '    case "$verb:$3:$2" in'
    yield from _cases("", parser, " ".join(_verbs(parser)))
    for name, verb in _verbs(parser).items():
        yield from _cases(name, verb)
    yield from ("    esac", '    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$2")', "}")
    yield "complete -o default -F _abupdate abupdate"
