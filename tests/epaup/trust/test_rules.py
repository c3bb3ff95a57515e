import pytest
from hypothesis import given
from hypothesis import strategies as st

from epaup.errors import TrustError
from epaup.formats.release import parse
from epaup.names import digest_of, intersect, matches
from epaup.trust.dsse import HEAD_TYPE, new_key, public_bytes, sign
from epaup.trust.rules import Anchor, accept_head, accept_keyring, raise_floor, verify_head
from epaup_proto.v1.release_pb2 import Pointer
from epaup_proto.v1.trust_pb2 import Envelope, Head
from tests.simulator import keyring

ROOT, KEYS = new_key(), [new_key(), new_key()]
FLEET = digest_of(public_bytes(ROOT))
ANCHOR = Anchor(FLEET, public_bytes(ROOT), 1)
FIRST = keyring(FLEET, 1, ROOT, {key: ["*"] for key in KEYS})
KEYRING = accept_keyring(ANCHOR, [FIRST])


def pointer(text):
    return Pointer(release=digest_of(text.encode()), record="0" * 64, version=1)


def head(sequence, key=KEYS[0], content="a", **fields):
    body = Head(fleet=FLEET, name="x", sequence=sequence, stable=pointer(content), **fields)
    return sign(HEAD_TYPE, body.SerializeToString(), key)


@given(
    st.lists(
        st.tuples(st.integers(1, 6), st.sampled_from(KEYS), st.sampled_from("ab")), max_size=12
    )
)
def test_a_head_is_accepted_exactly_when_it_is_no_step_back(offers):
    floors, best = [], (0, "")
    for sequence, key, content in offers:
        envelope = head(sequence, key, content)
        if sequence > best[0] or (sequence, content) == best:
            floors = raise_floor(floors, accept_head(KEYRING, "x", envelope, floors, 0))
            best = sequence, content
        else:
            with pytest.raises(TrustError):
                accept_head(KEYRING, "x", envelope, floors, 0)


def test_no_changed_bit_gives_another_head():
    good = head(5)
    encoded = good.SerializeToString()
    for bit in range(0, 8 * len(encoded), 3):
        changed = bytearray(encoded)
        changed[bit // 8] ^= 1 << bit % 8
        with pytest.raises(TrustError):
            verify_head(KEYRING, "x", parse(Envelope, bytes(changed)))


def test_roots_are_followed_only_in_a_signed_line():
    second, third = new_key(), new_key()
    line = [
        FIRST,
        keyring(FLEET, 4, second, {}, ROOT, second),
        keyring(FLEET, 7, third, {}, second, third),
        keyring(FLEET, 9, third, {}),
    ]
    assert accept_keyring(KEYRING, line).version == 9
    assert accept_keyring(Anchor(FLEET, public_bytes(third), 8), line).version == 9
    for broken in ([line[0], *line[2:]], [FIRST, keyring(FLEET, 4, second, {}, ROOT)], []):
        with pytest.raises(TrustError):
            accept_keyring(KEYRING, broken)
    with pytest.raises(TrustError):
        accept_keyring(accept_keyring(KEYRING, line), [keyring(FLEET, 10, ROOT, {})])


def test_two_keyrings_at_one_version_are_refused():
    with pytest.raises(TrustError, match="two different"):
        accept_keyring(KEYRING, [keyring(FLEET, 1, ROOT, {})])


def test_a_canary_reaches_its_share_and_keeps_its_receivers_as_it_grows():
    def chosen(share):
        trusted = verify_head(KEYRING, "x", head(1, canary=pointer("b"), canary_share=share))
        return {id for id in range(4000) if trusted.assigned(f"{id:016x}") == trusted.canary}

    assert 340 < len(chosen(0.1)) < 460
    assert chosen(0.1) < chosen(0.5) < chosen(1.0) == set(range(4000))


patterns = st.lists(st.from_regex(r"[ab]{0,2}\*|[ab]{1,3}", fullmatch=True), max_size=3)


@given(patterns, patterns, st.text("ab", min_size=1, max_size=3))
def test_the_intersection_of_scopes_covers_what_both_do(first, second, name):
    assert matches(intersect(first, second), name) == (
        matches(first, name) and matches(second, name)
    )
