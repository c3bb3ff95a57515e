"""The file of API keys, as people write it and as it changes."""

import pytest
from starlette.datastructures import Headers

from epaup.errors import InputError, TokenError
from epaup.transport.inference.access import Access

KEY, OTHER = "sk-0123456789abcdef", "sk-fedcba9876543210#x"


def patterns(access, key, header="Authorization"):
    value = f"Bearer {key}" if header == "Authorization" else key
    return access.admit(Headers({header: value})).patterns


def test_a_file_from_any_editor_gives_the_same_keys(tmp_path):
    text = f"\ufeff{KEY}\ta-*, b  # Team A\r\n\r\n# Team B\r\n  {OTHER} org/Base\r\n{KEY} c"
    (tmp_path / "keys").write_bytes(text.encode())
    access = Access(None, tmp_path / "keys")

    assert patterns(access, KEY) == patterns(access, KEY, "X-Api-Key") == ("a-*", "b", "c")
    assert patterns(access, OTHER) == ("org/Base",)
    with pytest.raises(TokenError):
        access.admit(Headers({"Host": "localhost"}))


@pytest.mark.parametrize("line", [KEY, f"a-* {KEY}", f"{KEY} *-a", f"{KEY} 'a-*'", f"{KEY} a@3"])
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
