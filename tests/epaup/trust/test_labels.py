"""Labels and reasons, as people type them and as heads carry them."""

import pytest

from epaup.errors import InputError, TrustError
from epaup.limits import LIMITS
from epaup.trust.dsse import HEAD_TYPE, KEYRING_TYPE, new_key, public_bytes, sign
from epaup.trust.labels import check_labels, parse_labels
from epaup.trust.rules import open_keyring, verify_head
from epaup_proto.v1.trust_pb2 import Action, Head, Keyring

KEY = new_key()
PUBLIC = public_bytes(KEY)
FIRST = {"release": "1" * 64, "record": "2" * 64, "version": 1}
SECOND = FIRST | {"version": 2}


def verified(**fields):
    keyring = Keyring(fleet="f", root=PUBLIC, publishers=[{"key": PUBLIC, "names": ["*"]}])
    head = Head(fleet="f", name="a", sequence=2, **fields)
    trusted = open_keyring(sign(KEYRING_TYPE, keyring.SerializeToString(), KEY))
    return verify_head(trusted, "a", sign(HEAD_TYPE, head.SerializeToString(), KEY))


def test_a_value_is_all_that_follows_the_first_equals_sign():
    assert parse_labels(["z=a=b c", "note=", "by=张"]) == {"by": "张", "note": "", "z": "a=b c"}
    assert check_labels({"step": 120, "loss": 0.5}) == {"loss": "0.5", "step": "120"}


@pytest.mark.parametrize(
    "pairs",
    [
        ["step"],
        ["=1"],
        ["a b=1"],
        ["a=1", "a=2"],
        ["a=two\nlines"],
        ["a=" + "x" * (LIMITS.text_bytes + 1)],
        [f"k{n}=1" for n in range(LIMITS.labels + 1)],
    ],
)
def test_a_wrong_label_is_refused(pairs):
    with pytest.raises(InputError):
        parse_labels(pairs)


@pytest.mark.parametrize(
    "fields",
    [
        {"stable": SECOND, "fallback": FIRST | {"release": "../../etc"}},
        {"fallback": FIRST},
        {"stable": SECOND, "action": Action.ACTION_DELETE},
        {"stable": SECOND, "reason": "\x1b[2J"},
        {"stable": SECOND, "labels": {"a b": "1"}},
    ],
)
def test_a_malformed_head_is_refused(fields):
    with pytest.raises(TrustError, match="malformed"):
        verified(**fields)


def test_a_head_vouches_only_for_what_it_introduces_or_signs_anew():
    canary = {"stable": FIRST, "canary": SECOND, "canary_share": 0.5}
    head = verified(**canary, action=Action.ACTION_CANARY)
    assert (head.vouches_for(1), head.vouches_for(2)) == (None, head.canary)
    assert (
        verified(**canary, action=Action.ACTION_RESIGN, vouched=[1]).vouches_for(1) == head.stable
    )
