"""Turns a page's blocks into steps for ./play, which are shell commands, and checks the output that a page promises."""

import ast
import json
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from exceptions import Entry
from pages import Block, example
from places import INSTALLS, Steps
from shell import check_without_running, commands_of

_NEEDS_MACHINE = re.compile(r"\b(sudo|apt|systemctl|journalctl)\s")
_FILE_NAME = re.compile(r"(?:#|/\*) (\w+\.(?:py|c))\b")
_CMAKE_PROJECT = "cmake_minimum_required(VERSION 3.22)\nproject(app C)\nadd_executable(app app.c)\n"


@dataclass
class Plan:
    sandbox: Steps = field(default_factory=list)
    machines: list[Steps] = field(default_factory=list)
    promises: list[tuple[int, str]] = field(default_factory=list)  # a block's line, and what it must print

    def place_for(self, shell: str) -> Steps:
        """Each way of installing gets a new machine, so that it cannot lean on another."""
        if not _NEEDS_MACHINE.search(shell):
            return self.sandbox
        if not self.machines or INSTALLS.search(shell):
            self.machines.append([])
        return self.machines[-1]


def _write(name: str, text: str) -> str:
    return f"printf %s {shlex.quote(text)} >{name}\n"


def _run_c(text: str) -> str:
    (documented,) = (line for line in example("docs/pool.md", "pkg-config").splitlines() if line.startswith("cc "))
    return f"{_write('block.c', text)}{documented.replace('ticket', 'block')} -Wall -Wextra -Werror\n./block\n"


def _run_python(text: str, line: int) -> str:
    return f"{_write(f'block_{line}.py', text)}run_python block_{line}.py\n"


def _uncalled(block: Block, blocks: list[Block]) -> list[str]:
    """The functions that a block defines, and that no block of its page uses."""
    if block.language == "python":
        kinds = ast.FunctionDef, ast.AsyncFunctionDef
        names = [node.name for node in ast.parse(block.text).body if isinstance(node, kinds)]
    else:
        names = re.findall(r"^\w[\w *]*?(\w+)\(.*\)\n\{", block.text, re.MULTILINE)
    code = "".join(each.text for each in blocks if each.language == block.language)
    return [name for name in names if name != "main" and len(re.findall(rf"(?<![\w.\"])\b{name}\b(?!\.)", code)) == 1]


def _program_step(block: Block, blocks: list[Block], callers: dict[str, Path]) -> str:
    """A block that begins with a file's name is only saved, if a later command names that file."""
    named = _FILE_NAME.match(block.text)
    if named and any(each.language == "sh" and each.line > block.line and named[1] in each.text for each in blocks):
        return _write(named[1], block.text)

    text = block.text
    if uncalled := _uncalled(block, blocks):
        name = uncalled[0] + (".py" if block.language == "python" else ".c.in")
        assert name in callers, f"line {block.line}: nothing calls {uncalled[0]}(), so the page needs a caller {name}"
        text += "\n" + callers.pop(name).read_text()
    return _run_python(text, block.line) if block.language == "python" else _run_c(text)


def _check_syntax(block: Block, absent: list[str]) -> None:
    match block.language:
        case "sh":
            check_without_running(block.text, absent)
        case "python":
            ast.parse(block.text)
        case "json":
            json.loads(block.text)
        case "yaml":
            list(yaml.safe_load_all(block.text))


def _with_stand_ins(block: Block, entries: list[Entry]) -> Block | None:
    """What is left to run of a block, if anything."""
    if entries:
        _check_syntax(block, [program for entry in entries for program in entry.absent])
    text = block.text
    for entry in entries:
        if entry.instead is None:
            return None
        text = text.replace(entry.text, entry.instead)
    return Block(block.line, block.language, text)


def plan_for(blocks: list[Block], entries: list[Entry], callers: list[Path]) -> Plan:
    for entry in entries:
        assert any(entry.text in block.text for block in blocks), f"no block has the listed text {entry.text!r}"
    plan, unused, last_run = Plan(), {path.name: path for path in callers}, None

    for written in blocks:
        block = _with_stand_ins(written, [entry for entry in entries if entry.text in written.text])
        if block is None:
            last_run = None
            continue
        place, steps = plan.sandbox, []
        match block.language:
            case "sh":
                place, steps = plan.place_for(block.text), commands_of(block.text)
            case "python" | "c":
                steps = [_program_step(block, blocks, unused)]
                if printed := re.findall(r"print\(.*\) +# (.*)", block.text):
                    plan.promises.append((block.line, "\n...\n".join(printed)))
            case "cmake":
                project = _write("project/CMakeLists.txt", _CMAKE_PROJECT + block.text)
                steps = [f'mkdir project\ncp "$here/inputs/app.c" project\n{project}']
                steps += ["cmake -S project -B project/build", "cmake --build project/build", "project/build/app"]
            case "ini":
                steps = [f"{_write('block.conf', block.text)}gpupoold --check --config block.conf\n"]
            case "json" | "yaml":
                _check_syntax(block, [])
            case "text" if last_run:
                plan.promises.append((last_run, block.text))
            case _:
                raise AssertionError(f"line {block.line}: this {block.language!r} block is neither run nor listed")
        place.extend((block.line, step) for step in steps)
        last_run = block.line if steps else None

    assert not unused, f"no block needs the callers {sorted(unused)}"
    return plan


def keeps_promise(output: str, promised: str) -> bool:
    """The promised lines are among the output's, together and in order, whatever the spacing. `...` is any text."""

    def squeezed(text: str) -> str:
        return "".join(" ".join(line.split()) + "\n" for line in text.splitlines() if line.strip())

    parts = re.split(r"^\.\.\.\n|\.\.\.", squeezed(promised), flags=re.MULTILINE)
    return bool(re.search("^" + ".*?".join(map(re.escape, parts)), squeezed(output), re.MULTILINE | re.DOTALL))
