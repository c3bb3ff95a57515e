"""The file of API keys, as people write it and as it changes."""

from pathlib import Path

import pytest
from multidict import CIMultiDict

from epaup.errors import InputError, TokenError
from epaup.transport.inference.access import Access

KEY, OTHER = "sk-0123456789abcdef", "sk-fedcba9876543210#x"
HEX = "3f1c9a7be2d04c55a1e07b9d0c41d08e"


def patterns(access, key, header="Authorization"):
    value = f"Bearer {key}" if header == "Authorization" else key
    return access.admit(CIMultiDict({header: value})).patterns


def test_a_file_from_any_editor_gives_the_same_keys(tmp_path):
    text = f"\ufeff{KEY}\ta-*, b  # Team A\r\n\r\n# Team B\r\n  {OTHER} org/Base\r\n{KEY} c"
    (tmp_path / "keys").write_bytes(text.encode())
    access = Access(None, tmp_path / "keys")

    assert patterns(access, KEY) == patterns(access, KEY, "X-Api-Key") == ("a-*", "b", "c")
    assert patterns(access, OTHER) == ("org/Base",)
    with pytest.raises(TokenError):
        access.admit(CIMultiDict({"Host": "localhost"}))


@pytest.mark.parametrize(
    "names",
    [
        "*",
        f"a-* acme-{HEX}",
        "Qwen/* Qwen3-8B a.b_c",
        "sk-support-chat-2024 hf_Qwen2_5_7B_instruct a",
        "customersupportv2 acme-customersupport2024 tinyllama1bchatv10 a",
        f"/home/josé/.cache/snapshots/{HEX} ./base ~/base/ s3://bucket/base a",
    ],
)
def test_names_prefixes_and_the_names_of_bases_are_taken(tmp_path, names):
    (tmp_path / "keys").write_text(f"{KEY} {names}  # not b\u2028{OTHER} *\n")
    access = Access(None, tmp_path / "keys")
    assert patterns(access, KEY) == tuple(names.split())
    with pytest.raises(TokenError):
        patterns(access, OTHER)


NEAR_MISSES = [
    *(KEY, f"a-* {KEY}", f"{KEY}=a-* b", f"{KEY}: a-*", f'"{KEY}" a-*', f"{KEY} = a-*"),
    *(f"{KEY} {names}" for names in ("*-a", "'a-*'", "a@3", "A-*", "a;b", "[a, b]", "a \\")),
    *(f"{KEY} a- *", f"{KEY} * !b", f"{KEY} * -b", f"{KEY} * except b", f"{KEY} a-* not b"),
    *(f"{KEY} a{mark} b" for mark in ("#", "//", " //", " //old", " ;", " --", " (", " Note:")),
    *(f"{mark}{KEY} *" for mark in ("//", ";", "--", "!")),
    *(f"{KEY} a{HEX} b", f"{KEY} a {OTHER[:-2]} b", f"{KEY} a\f{HEX} b"),
    *(f"acme-support-live {KEY} a-*", "    acme-support-live acme-sales"),
]


@pytest.mark.parametrize("line", NEAR_MISSES)
def test_a_bad_line_stops_the_start_without_showing_the_key(tmp_path, line):
    (tmp_path / "keys").write_text(f"# Keys\n{line}\n")
    with pytest.raises(InputError, match="line 2") as caught:
        Access(None, tmp_path / "keys")
    assert KEY not in str(caught.value)


def test_a_later_fault_never_keeps_a_removed_key_working(tmp_path, caplog):
    file = tmp_path / "keys"
    file.write_text(f"{KEY} a\n{OTHER} b\n")
    access = Access("operator", file)

    file.write_text(f"oops\n{OTHER} b\n")
    for _ in range(3):
        assert patterns(access, OTHER) == ("b",)
    with pytest.raises(TokenError):
        patterns(access, KEY)
    assert caplog.text.count("line 1") == 1

    file.unlink()
    with pytest.raises(TokenError):
        patterns(access, OTHER)
    assert patterns(access, "operator") == ("*",)
    file.write_text(f"{KEY} c\n")
    assert patterns(access, KEY) == ("c",)


def test_a_key_given_in_place_of_the_file_is_not_repeated():
    with pytest.raises(InputError, match="cannot read API keys from the path given: No such file"):
        Access(None, Path("correct-horse-battery-staple"))
