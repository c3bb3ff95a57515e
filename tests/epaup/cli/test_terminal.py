import sys

import pytest

from epaup.cli.terminal import table_lines, wrapped

HEADER = ["NAME", "STATE", "SIGNED BY", "NOTE"]
ROWS = [("edge-1", "live", "trainer", "-"), ("edge-22", "failing", "ops", "the disk is full")]
WHOLE = [
    "NAME     STATE    SIGNED BY  NOTE",
    "edge-1   live     trainer    -",
    "edge-22  failing  ops        the disk is full",
]


@pytest.fixture
def screen(monkeypatch):
    def resize(columns, is_terminal=True):
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)

    return resize


def test_nothing_is_folded_in_a_pipe(screen):
    screen(10, is_terminal=False)
    assert table_lines(HEADER, ROWS) == WHOLE
    assert wrapped("the  disk is full", "note: ") == ["note: the  disk is full"]


def test_a_table_is_folded_only_once_it_is_too_wide(screen):
    screen(45)
    assert table_lines(HEADER, ROWS) == WHOLE
    screen(44)
    assert table_lines(HEADER, ROWS) == [
        *WHOLE[:2],
        "edge-22  failing  ops        the disk is",
        "                             full",
    ]


@pytest.mark.parametrize("columns", range(16, 48))
def test_no_width_loses_a_character_or_overflows(screen, columns):
    screen(columns)
    lines = table_lines(HEADER, ROWS, "  ")
    assert max(map(len, lines)) <= columns
    assert sorted("".join("".join(lines).split())) == sorted("".join("".join(WHOLE).split()))


def test_a_cell_is_never_read_as_markup(screen):
    screen(80)
    assert table_lines(["AT"], [["[red]é[/red] :smile:"]])[1] == "[red]é[/red] :smile:"


def test_wide_characters_take_two_columns(screen):
    screen(80)
    assert table_lines(["AT", "ID"], [("東京", 1), ("Köln", 2)]) == [
        "AT    ID",
        "東京  1",
        "Köln  2",
    ]


def test_text_breaks_at_spaces_and_never_inside_a_path(screen):
    screen(16)
    assert wrapped("it is in /a/long/path-to/folder now", "> ") == [
        "> it is in",
        "  /a/long/path-to/folder",
        "  now",
    ]


def test_control_characters_never_reach_the_terminal(screen):
    screen(80)
    assert (
        table_lines(["LABEL"], [["a\x1b[2J\nb"]])[1:] == wrapped("a\x1b[2J\nb") == [r"a\x1b[2J\nb"]
    )
