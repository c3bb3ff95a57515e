import hashlib
import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epaup.codec import expand
from epaup.codec.expand import Embedding, Expansion, exact_product
from epaup.errors import CorruptError
from epaup.formats.base_model import SavedModel
from epaup.formats.safetensors import write_tensors


class Held:
    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def rows(self, start, stop):
        return self.array[start:stop].astype(np.float32)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def frame(table, rank=4, columns=4):
    embedding = Embedding(Held(table))
    expansion = Expansion(
        embedding.digest, normal(1, table.shape[1], rank), normal(2, rank, columns)
    )
    return embedding, expansion, expand.encode(expansion)


def test_decoding_gives_the_dense_product_and_the_bits_that_were_signed():
    table = normal(0, 9000, 96)
    embedding, expansion, payload = frame(table, columns=3)
    found = expand.decode(payload, 9000 * 3 * 4, embedding)
    signed = expand.expand(embedding, expansion.coefficients, expansion.rotation)
    assert found.tobytes() == signed.tobytes()
    dense = table.astype(float) @ expansion.coefficients @ expansion.rotation
    assert np.linalg.norm(signed - dense) < 1e-6 * np.linalg.norm(dense)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.sampled_from([1, 2, 33, 512, 8192]), st.integers(0, 30))
def test_no_order_of_summation_changes_a_bit(seed, width, spread):
    random = np.random.default_rng(seed)
    left = normal(seed, 5, width) * np.float32(2) ** random.integers(
        -spread, spread + 1, width, "i1"
    )
    right = normal(seed + 1, width, 3)
    # Terms that cancel leave only rounding, which is where orders differ.
    left, right = np.hstack([left, -left]), np.vstack([right, right])
    right[:, 0] = normal(seed + 2, 2 * width)
    order = random.permutation(2 * width)
    product = exact_product(left, right)
    assert product.tobytes() == exact_product(left[:, order], right[order]).tobytes()
    assert product[:, 1:].tobytes() == bytes(5 * 2 * 4)


def test_the_bits_and_the_digest_are_part_of_the_format():
    table = ((np.arange(700 * 40) * 7919 % 1009 - 504) / 777).astype(np.float32).reshape(700, 40)
    embedding = Embedding(Held(table))
    tensor = expand.expand(embedding, table[:40, :4], table[50:54, :4])
    assert hashlib.sha256(tensor.tobytes()).hexdigest()[:16] == "e53fce206670b23f"
    assert embedding.digest[:16] == "0812cf8ee7a70df6"


def test_the_size_of_blocks_changes_nothing(monkeypatch):
    table = normal(0, 100, 24)
    embedding, _, payload = frame(table)
    whole = expand.decode(payload, 1600, embedding).tobytes()
    monkeypatch.setattr(expand, "_BLOCK_VALUES", 70)
    again = Embedding(Held(table))
    assert expand.decode(payload, 1600, again).tobytes() == whole
    assert again.digest == embedding.digest


def test_the_digest_follows_values_not_their_dtype(tmp_path):
    table = normal(0, 64, 16).astype(ml_dtypes.bfloat16)
    (tmp_path / "model.safetensors").write_bytes(write_tensors({"e": table}))
    (tmp_path / "config.json").write_text("{}")
    digest = Embedding(SavedModel.at(tmp_path).tensors["e"]).digest
    assert digest == Embedding(Held(table.astype(np.float32))).digest
    assert digest != Embedding(Held(table.reshape(32, 32))).digest
    table[63, 15] *= 2
    assert digest != Embedding(Held(table)).digest


def test_rows_of_zeros_and_of_tiny_values_expand_to_finite_values():
    table = normal(0, 3, 8) * np.array([[0], [1e-42], [1e30]], np.float32)
    product = exact_product(table, normal(1, 8, 2))
    assert np.allclose(product, table.astype(float) @ normal(1, 8, 2), rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(
    "damage",
    [
        lambda payload: b"",
        lambda payload: payload[:-1],
        lambda payload: payload + bytes(4),
        lambda payload: struct.pack("<3I", 25, 4, 4) + payload[12:],
        lambda payload: struct.pack("<3I", 24, 2**31, 4) + payload[12:],
        lambda payload: struct.pack("<3I", 24, 4, 0) + payload[12:-64],
        lambda payload: payload[:-4] + struct.pack("<f", float("nan")),
    ],
)
def test_nonsense_is_refused(damage):
    embedding, _, payload = frame(normal(0, 100, 24))
    with pytest.raises(CorruptError):
        expand.decode(damage(payload), 1600, embedding)


def test_a_frame_for_another_vocabulary_is_refused():
    _, _, payload = frame(normal(0, 100, 24))
    with pytest.raises(CorruptError, match="101 x 24"):
        expand.decode(payload, 1600, Embedding(Held(normal(0, 101, 24))))
