"""Every fenced block of every page is run, or is listed in exceptions.toml."""

import exceptions
import places
import pytest
from pages import PAGES, blocks_of, name_of
from places import HERE
from steps import keeps_promise, plan_for

LISTED = exceptions.load()


def key_of(page):
    """What the page's callers and set-up are named after."""
    return name_of(page).removeprefix("docs/").removesuffix(".md").replace("/", "-")


def play(plan, folder, setup=""):
    outputs = places.in_sandbox(folder / "sandbox", [(0, setup), *plan.sandbox]) if plan.sandbox else {}
    for number, steps in enumerate(plan.machines):
        outputs |= places.in_machine(folder / f"machine-{number}", steps)
    for line, promised in plan.promises:
        assert keeps_promise(outputs[line], promised), f"line {line} printed:\n{outputs[line]}\nand not:\n{promised}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_examples(page, tmp_path):
    callers = list(HERE.glob(f"callers/{key_of(page)}/*.*"))
    setup = HERE / f"setups/{key_of(page)}.sh"
    plan = plan_for(blocks_of(page.read_text()), LISTED.get(name_of(page), []), callers)
    play(plan, tmp_path, setup.read_text() if setup.exists() else "")


def test_nothing_is_kept_for_a_page_that_has_gone():
    assert set(LISTED) <= set(map(name_of, PAGES))
    assert {path.stem for path in [*HERE.glob("callers/*"), *HERE.glob("setups/*")]} <= set(map(key_of, PAGES))
