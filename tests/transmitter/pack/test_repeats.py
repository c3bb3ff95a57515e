"""Tensors that repeat, and what is prepared between steps, from a publisher to a client."""

import numpy as np
import pytest

from epaup import Client
from epaup.codec import by_exponent, orders
from epaup.codec.buffers import Buffers
from epaup.codec.frames import decode_frame, fill_repeats, read_spans
from epaup.codec.orders import Orders
from epaup.errors import InputError
from epaup.formats.release import Release, check_frames, place_frames
from epaup.formats.safetensors import write_tensors
from epaup_proto.v1.release_pb2 import File, Frame, Manifest, Pointer, Recipe, Record, Repeat
from epaup_tx import Publisher
from epaup_tx.pack.coding import encode_piece, frame_of, read_piece
from epaup_tx.pack.pieces import cut, read_structures
from epaup_tx.pack.repeats import find_repeats
from epaup_tx.read.adapter import Adapter
from tests.synthetic import WEIGHTS, SharedFactor, Training, square, weights_of


def test_a_shared_factor_is_sent_once_by_every_route(fleet, tmp_path):
    training, folder = SharedFactor(experts=40, inputs=5000, outputs=300), tmp_path / "adapter"
    unique = (5000 + 40 * 300) * training.rank * 2
    invite = fleet.json("epaup-tx", "invite")["invite"]
    with Publisher() as publisher, Client(tmp_path / "follower", invite) as follower:
        # The experts part ways for one step, so that a route has repeats that do not line up.
        for number, is_shared in enumerate([True, True, True, False, True, True]):
            training.is_shared = is_shared
            published = publisher.publish(training.step().save(folder), "moe")
            assert weights_of(follower.pull("moe").path) == weights_of(folder)
            with Client(tmp_path / f"late-{number}", invite) as late:
                assert weights_of(late.pull("moe").path) == weights_of(folder)
            if number < 3:
                assert published.wire_bytes < unique / (4 if number else 1.2)
    assert len(weights_of(folder)) > 10 * unique


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_only_equal_bytes_are_repeats(tmp_path, is_on_disk):
    first = np.arange(1000, dtype=np.float32)
    almost = np.concatenate([first[:-1], first[:1]])
    zeros, small = np.zeros(1000, np.float32), first[:8]
    tensors = [first, almost, almost, first.reshape(10, 100), zeros, zeros, small, small]
    file = write_tensors({str(number): tensor for number, tensor in enumerate(tensors)})
    if is_on_disk:
        (tmp_path / WEIGHTS).write_bytes(file)
    files = {WEIGHTS: tmp_path / WEIGHTS if is_on_disk else file}
    structures = read_structures(files)
    starts = {name: entry.start for name, entry in structures[WEIGHTS].tensors.items()}
    assert find_repeats(files, structures) == {WEIGHTS: {("2", starts["1"]), ("3", starts["0"])}}


def test_a_repeat_is_filled_from_the_file_from_its_own_frame_or_from_both(tmp_path):
    (tmp_path / "file").write_bytes(b"abcd\0\0\0\0\0\0\0\0\0\0\0")
    places = [(2, 2, 0), (4, 4, 2), (8, 3, 5)]
    frame = Frame(repeats=[Repeat(start=at, size=size, origin=of) for at, size, of in places])
    data = np.frombuffer(bytearray(b"ef........."), np.uint8)
    fill_repeats(frame, data, 4, tmp_path / "file")
    assert data.tobytes() == b"efabcdeffab"


@pytest.mark.parametrize(
    "places", [[(4, 5, 0)], [(4, 0, 0)], [(9, 1, 0)], [(4, 2, 0), (5, 2, 0)], [(4, 2, 3)]]
)
def test_an_impossible_repeat_is_refused(places):
    repeats = [Repeat(start=at, size=size, origin=of) for at, size, of in places]
    recipe = Recipe(frames=[Frame(size=8, sha256=bytes(32), repeats=repeats)])
    with pytest.raises(InputError, match="repeat"):
        check_frames(recipe)
        list(place_frames(release_with(recipe, 8), recipe))


def release_with(recipe, size):
    manifest = Manifest(files=[File(name=WEIGHTS, size=size)])
    return Release("a", Pointer(), Record(recipes=[recipe]), manifest, b"")


def code(files, source, prepared=None):
    adapter, structures, buffers = Adapter(files), read_structures(files), Buffers()
    for piece in cut(adapter, structures, read_structures(source), find_repeats(files, structures)):
        data = read_piece(files, piece, buffers)
        payload = bytes(encode_piece(adapter, piece, data, source, buffers, prepared))
        yield frame_of(piece, payload), payload


@pytest.mark.parametrize("make", [lambda: Training(square(9, 4096), 16), SharedFactor])
def test_a_prepared_step_sorts_nothing_at_either_end(make, monkeypatch, tmp_path):
    training = make()
    old, new = ({WEIGHTS: write_tensors(training.step().tensors())} for _ in range(2))
    release = release_with(Recipe(frames=[frame for frame, _ in code(old, {})]), len(old[WEIGHTS]))
    unprepared = list(code(new, old))
    coding, decoding = Orders(release, old), Orders(release, old, for_decoding=True)
    coding.prepare()
    decoding.prepare()
    monkeypatch.delattr(by_exponent, "sort")
    assert list(code(new, old, coding)) == unprepared
    with (tmp_path / WEIGHTS).open("wb", buffering=0) as output:
        for frame, payload in unprepared:
            reference = read_spans(old[WEIGHTS], [(frame.reference[0].offset, frame.size)])
            data = decode_frame(
                frame, payload, reference, None, None, decoding.find(WEIGHTS, frame)
            )
            fill_repeats(frame, data, output.tell(), tmp_path / WEIGHTS)
            output.write(data)
    assert weights_of(tmp_path) == new[WEIGHTS]


def test_preparing_ends_at_its_memory_when_told_or_when_the_file_is_gone(monkeypatch, tmp_path):
    files = {WEIGHTS: write_tensors(Training(square(9, 4096), 16).tensors())}
    frames = [frame for frame, _ in code(files, files)]
    recipe = Recipe(frames=[frame for frame, _ in code(files, {})])

    def found(files, stop):
        prepared = Orders(release_with(recipe, sum(frame.size for frame in frames)), files)
        prepared.prepare(lambda: stop)
        return [prepared.find(WEIGHTS, frame) is not None for frame in frames]

    assert found(files, stop=False) == [True] * 4
    assert found(files, stop=True) == found({WEIGHTS: tmp_path / "gone"}, stop=False) == [False] * 4
    monkeypatch.setattr(orders, "MOST_BYTES", 1 << 20)
    assert found(files, stop=False) == [True, True, False, False]
