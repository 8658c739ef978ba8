"""Takes shell text apart, and checks what can be checked of it without running it."""

import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator

from pages import ROOT
from places import BUILD, ENVIRONMENT

_PREFIXES = {"sudo", "if", "then", "else", "do", "while", "until", "!", "{", "time"}
_BUILT_IN = {"for", "done", "fi", "}", "cd", "export", "wait", "set", "unset", "source", ".", "$"}


def commands_of(text: str) -> list[str]:
    """The top-level commands. Each is run alone, because `set -e` would overlook a failure of `a` in `a && b`."""
    commands, pending = [], ""
    for line in text.splitlines(keepends=True):
        pending += line
        complaint = subprocess.run(["bash", "-n"], input=pending, text=True, capture_output=True, check=False).stderr
        if not complaint and not line.endswith("\\\n"):
            commands.append(pending)
            pending = ""
    assert not pending, f"this is not valid shell:\n{pending}"
    return commands


def _calls(text: str) -> Iterator[list[str]]:
    """The words of each simple command, from its program on."""
    for command in commands_of(text):
        line = re.sub(r"<<(?!<).*", "", command, flags=re.DOTALL).replace("\\\n", " ")
        lexer = shlex.shlex(re.sub(r"(^|\s)#.*", "", line), posix=True, punctuation_chars="();|&\n")
        lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
        words: list[str] = []
        for word in [*lexer, ";"]:
            if word and not word.strip("();|&\n"):
                if words:
                    yield words
                words = []
            elif words or not (word in _PREFIXES or re.match(r"\w+=|\d$", word)):
                words.append(word)


def _manual(words: list[str]) -> str | None:
    """The text that names every option of one of our programs, or None if the program is not ours."""
    program = words[0]
    if program in ("gpupoold", "gpupoolctl"):
        subcommand = words[1:2] if program == "gpupoolctl" else []
        return subprocess.check_output([BUILD / "bin" / program, *subcommand, "--help"], text=True)
    path = BUILD / program.removeprefix("build/") if program.startswith("build/") else ROOT / program
    return path.read_text(errors="replace") if "/" in program and path.is_file() else None


def check_without_running(text: str, absent: list[str]) -> None:
    """Its syntax is right, its programs exist unless they are `absent`, and ours have the options that it gives."""
    for words in _calls(text):
        if words[0] in _BUILT_IN or words[0] in absent:
            continue
        manual = _manual(words)
        if manual is None:
            assert shutil.which(words[0], path=ENVIRONMENT["PATH"]), f"there is no program {words[0]}"
            continue
        for word in words[1 : words.index("--") if "--" in words else None]:
            if option := re.match(r"--([\w-]+)", word):
                # A compiled program may have an option's name only as a string for getopt_long().
                assert re.search(rf"(--|\0){option[1]}(?![\w-])", manual), f"{words[0]} has no option {option[0]}"
