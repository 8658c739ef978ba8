"""The runner notices each way in which a page can be wrong."""

import pytest
from exceptions import Entry
from pages import blocks_of, broken_links
from steps import plan_for
from test_examples import play


def page(*blocks):
    return blocks_of("".join(f"Prose.\n\n```{block}\n```\n" for block in blocks))


@pytest.mark.parametrize(
    ("blocks", "complaint"),
    [
        (["sh\nfalse && true\ntrue"], "line 3 failed"),
        (["sh\nfalse | true"], "line 3 failed"),
        (["sh\nfor each in false true; do $each & done\nwait"], "line 3 failed"),
        (["sh\ntouch /etc/gpupool-docs-test"], "Read-only file system"),
        (["sh\nif true"], "not valid shell"),
        (["python\nx = 0", "python\n1 / x"], "ZeroDivisionError"),
        (["python\nimport os; os._exit(0)"], "line 3 failed"),
        (["python\ndef unused(): pass"], "nothing calls unused"),
        (["python\nprint(1)  # 2"], "and not"),
        (["c\nint main(void) { return 7; }"], "status 7"),
        (["ini\n[device host]\nmax_size = lots"], "block.conf:2"),
        (["sh\necho 12", "text\n1"], "and not"),
        (["text\nthe output of nothing"], "neither run nor listed"),
        (["console\n$ true"], "neither run nor listed"),
    ],
)
def test_a_wrong_example_fails(blocks, complaint, tmp_path):
    with pytest.raises(AssertionError, match=complaint):
        play(plan_for(page(*blocks), [], []), tmp_path)


@pytest.mark.parametrize(
    ("command", "listed", "complaint"),
    [
        ("true", "false", "no block has"),
        ("true && tests/gone", "", "no program tests/gone"),
        ("tests/run --asan --fast", "", "no option --fast"),
        ("X=1 gpupoolctl ls --max-size 1G", "", "no option --max-size"),
    ],
)
def test_a_listed_block_is_still_checked(command, listed, complaint):
    with pytest.raises(AssertionError, match=complaint):
        plan_for(page(f"sh\n{command}"), [Entry("a reason", listed)], [])


def test_a_broken_link_is_found(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("# A `b`'s c\n[1](#a-bs-c) [2](page.md#d) [3](gone.md) [4](https://example.org)\n```sh\n# d\n```\n")
    assert broken_links(path) == ["page.md#d", "gone.md"]
