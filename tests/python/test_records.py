import array
import asyncio
import collections
import ctypes
import dataclasses
import enum
import math
import pickle
import subprocess
from multiprocessing.reduction import ForkingPickler

import gpupool
import ml_dtypes
import numpy as np
import pytest
from support import MIB, PATIENCE_S, PROGRAMS, start_python, wait_until


@pytest.fixture
def link(pool, device):
    """One cell, so that a refusal that cost a cell would stall the next send."""
    return pool.producer("c", cell_size=4096, cells=1, device=device), pool.consumer("c")


def copy_of(pooled):
    return np.frombuffer(pooled.read(), pooled.dtype).reshape(pooled.shape)


def assert_same(pooled, expected):
    assert (pooled.dtype, pooled.shape, pooled.read()) == (expected.dtype, expected.shape, expected.tobytes())


def test_fields_change_from_cell_to_cell_across_processes(pool, device):
    sender = start_python(f"""
        import numpy as np
        pool = gpupool.connect()
        with pool.producer("c", cell_size=3000, device="{device}", cells=2, min_consumers=1) as producer:
            for i in range(40):
                image = np.full((5, i, 3), i, "u1" if i % 2 else "f4")
                producer.send({{"image": image, "boxes": np.ones((i % 3, 4), "f4"), "id": i, f"n{{i}}": "é" * i}})
        """)
    count = 0
    for i, cell in enumerate(pool.consumer("c")):
        assert list(cell) == ["image", "boxes", "id", f"n{i}"]
        assert_same(cell["image"], np.full((5, i, 3), i, "u1" if i % 2 else "f4"))
        assert_same(cell["boxes"], np.ones((i % 3, 4), "f4"))
        assert (cell["id"], cell[f"n{i}"], cell["image"].device, cell["image"].readonly) == (i, "é" * i, device, True)
        assert cell["boxes"].address % 256 == 0
        count += 1
    sender.communicate()
    assert (count, sender.returncode) == (40, 0)


class Colour(enum.IntEnum):
    RED = 3


VALUES = [
    *((each, each) for each in (True, False, None, 0, -(2**63), 2**64 - 1, 0.1, -math.inf, 1 - 2j)),
    *((each, each) for each in ("", "a\0b\n\x1b[2J", "猫🐈", "caf\udce9.png", b"", b"\0\xff", "x" * 500_000)),
    (Colour.RED, 3),
    (np.bool_(True), True),
    (np.int8(-3), -3),
    (np.uint64(2**64 - 1), 2**64 - 1),
    (np.float16(0.1), float(np.float16(0.1))),
    (np.float32(0.1), float(np.float32(0.1))),
    (np.complex64(1j), 1j),
    (np.str_("cat"), "cat"),
    (np.bytes_(b"cat"), b"cat"),
    (ml_dtypes.bfloat16(1.5), 1.5),
]


def test_values_arrive_exactly_and_take_no_room_in_the_cell(pool, device):
    producer, consumer = pool.producer("c", 1, device=device), pool.consumer("c")
    producer.send({f"v{i}": sent for i, (sent, _) in enumerate(VALUES)}, meta=b"m")
    with consumer.receive() as cell:
        assert cell.meta == b"m"
    # They are copies, which outlast the cell.
    assert [(each, type(each)) for each in cell.values()] == [(each, type(each)) for _, each in VALUES]


def test_fields_are_filled_in_place(pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", cell_size=1000, cells=1)
    with producer.acquire({"image": ((2, 3), "uint8")}) as cell:
        cell["image"].numpy()[:] = 7
        cell["id"] = "not known yet"
        cell.add("boxes", (1, 4), "float32").numpy()[:] = 2
        cell["boxes"] = np.full((1, 4), 3, "f4")
        cell["scores"] = [0.5, 0.25]
        cell["id"] = 17
        assert (cell["id"], "boxes" in cell) == (17, True)
    with consumer.receive() as cell:
        assert cell.keys() == ["image", "boxes", "scores", "id"]
        assert [cell[name].numpy().tolist() for name in cell.keys()[:3]] == [[[7] * 3] * 2, [[3] * 4], [0.5, 0.25]]
        assert (cell["id"], cell.get("other", 5)) == (17, 5)
    producer.send(b"plain")
    cell = consumer.receive()
    assert (cell.keys(), cell.read()) == ([""], b"plain")


def test_an_array_keeps_its_bytes_when_fields_are_added(pool, device):
    consumer, producer = pool.consumer("c"), pool.producer("c", 300, cell_size=301, device=device)
    with producer.acquire() as cell:
        cell.write(b"a" * 300)
        cell["none"], cell["one"], cell["id"] = np.zeros(0), np.ones(1, "u1"), 4
    cell = consumer.receive()
    assert (cell.read(), cell["one"].read(), cell["id"]) == (b"a" * 300, b"\1", 4)


def test_cell_size_is_the_plain_sum_of_the_arrays(pool):
    arrays = {f"a{i}": np.full(1, i, "u1") for i in range(17)}
    consumer, producer = pool.consumer("c"), pool.producer("c", cell_size=17)
    producer.send(arrays)
    assert [each.read()[0] for each in consumer.receive().values()] == list(range(17))
    with pytest.raises(gpupool.InvalidError, match=r"18 bytes .* 17 bytes; .* cell_size"):
        producer.send({"a": np.zeros(18, "u1")})


Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize("kind", [tuple, list, Pair._make])
@pytest.mark.parametrize(
    "items",
    [
        (np.full(3, 255, "u1"), np.full(3, 0.5, "f4")),
        (np.full(3, 2**60 + 1), np.full(3, 0.5)),
        (np.ones((2, 3), "f4"), np.ones(2, "f4")),
        (np.ones(3, "f4"), np.zeros(3, "f4")),
        (array.array("h", [1, 2]), array.array("f", [0.5, 2])),
        (bytearray(b"ab"), [0.5, 2]),
    ],
)
def test_the_arrays_of_a_tuple_keep_their_types(link, kind, items):
    producer, consumer = link
    producer.send(kind(items))
    cell = consumer.receive()
    first, second = cell
    for arrived, sent in zip((first, second, cell[0], cell[-1]), items * 2, strict=True):
        assert_same(arrived, np.asarray(sent))
    with pytest.raises(IndexError, match="has no item 2"):
        cell[2]
    with pytest.raises(TypeError, match="slice the cell's numpy"):
        cell[:1]


def test_a_tuple_may_have_values_and_like_arrays_are_still_one_array(link):
    producer, consumer = link
    producer.send((np.ones(2), 17, "cat"))
    with consumer.receive() as cell:
        assert (cell[1], cell[2]) == (17, "cat")
    for items in (np.ones(2, "f4"), np.zeros(2, "f4")), [1, 2.5]:
        producer.send(items, timeout=PATIENCE_S)
        with consumer.receive() as cell:
            assert_same(cell, np.asarray(items))


@pytest.mark.parametrize("kind", [tuple, list, Pair._make])
@pytest.mark.parametrize(
    "numbers", [(17, 0), (17, 0.5), (False, True), (True, 3), (0.5, 1j), (2**53 + 1, 0.5), (-1, 2**63), (0.0, 2.0)]
)
def test_the_numbers_of_a_tuple_keep_their_values_and_types(link, kind, numbers):
    producer, consumer = link
    producer.send(kind(numbers))
    cell = consumer.receive()
    assert repr((*cell, cell[-1])) == repr((*numbers, numbers[-1]))


@pytest.mark.parametrize(
    "numbers", [(17, 0.5), Pair(1, 2), [0, *[0.5] * 254], [0, *[0.5] * 255], [[1, 0], [0.5, 2]], ((1, 0), (0, 1)), ()]
)
def test_numbers_are_also_one_array(pool, numbers):
    producer, consumer = pool.producer("c", cell_size=2048, cells=4096), pool.consumer("c")
    producer.send(numbers)
    producer.send(consumer.receive())
    cell = consumer.receive()
    for arrived in cell, pool.array(cell), pickle.loads(ForkingPickler.dumps(cell)):
        assert_same(arrived, np.asarray(numbers))


def test_the_lists_of_a_tuple_keep_their_types(link):
    producer, consumer = link
    producer.send(([17, 18], [0.5, 0.25]))
    ids, scores = consumer.receive()
    assert_same(ids, np.array([17, 18]))
    assert_same(scores, np.array([0.5, 0.25]))


@pytest.mark.parametrize("pair", [Pair(1, 2), Pair(np.ones(2), np.zeros(2)), Pair("cat", np.ones(3, "u1"))])
def test_a_named_tuple_keeps_its_names_and_its_order(pool, pair):
    producer, consumer = pool.producer("c", cell_size=100), pool.consumer("c")
    producer.send(pair)
    producer.send(consumer.receive())
    cell = consumer.receive()
    assert cell.keys() == ["x", "y"]
    for arrived, sent in zip((*cell, cell["x"], cell["y"]), pair * 2, strict=True):
        np.testing.assert_array_equal(arrived, sent, strict=True)


def test_a_dataclass_is_a_record_even_if_it_has_a_shape(link):
    producer, consumer = link
    detection = dataclasses.make_dataclass("Detection", ["boxes", "shape", "label"], slots=True)
    producer.send(detection(np.ones((0, 4), "f4"), 3, None))
    cell = consumer.receive()
    assert_same(cell["boxes"], np.ones((0, 4), "f4"))
    assert cell.items()[1:] == [("shape", 3), ("label", None)]


def test_adding_a_field_to_a_received_cell_keeps_its_own_array(pool, device):
    producer, consumer = pool.producer("c", cell_size=100, cells=8, device=device), pool.consumer("c")
    frame = np.arange(6, dtype="i2").reshape(2, 3)
    producer.send(frame)
    producer.send({**consumer.receive(), "id": 1})
    producer.send(pickle.loads(ForkingPickler.dumps(dict(consumer.receive(), boxes=np.ones(4)))))
    cell = consumer.receive()
    assert_same(cell, frame)
    assert_same(cell["boxes"], np.ones(4))
    assert (list(cell), cell["id"]) == (["", "id", "boxes"], 1)
    with pytest.raises(gpupool.InvalidError, match="would lose its fields"):
        producer.send([cell, cell])

    producer.send({})
    assert dict(consumer.receive()) == {}
    producer.send(0.5)
    with pytest.raises(TypeError, match="no numbered items"):
        sum(consumer.receive())


def test_nothing_else_converts_mixed_arrays_either(pool):
    mixed = np.ones(2, "u1"), np.ones(2, "f4")
    producer = pool.producer("c", cell_size=100)
    for copy_in in pool.array, pool.empty((2, 2), "float32").write, lambda data: producer.send({"both": data}):
        with pytest.raises(gpupool.InvalidError, match=r"the uint8 .* would be converted"):
            copy_in(mixed)


@pytest.mark.parametrize(
    ("message", "error", "cause"),
    [
        ({"labels": ["cat", "dog"]}, gpupool.InvalidError, "field 'labels'.*json.dumps"),
        ({"inner": {"a": 1}}, gpupool.InvalidError, "field 'inner'.*dict"),
        ({"any": object()}, gpupool.InvalidError, "field 'any'"),
        ({"id": 2**64}, gpupool.InvalidError, "field 'id'.*64 bits"),
        ({"when": np.datetime64("2020")}, gpupool.InvalidError, "field 'when'.*datetime"),
        ({"m": np.ma.masked_equal([1, 2], 2)}, gpupool.InvalidError, "field 'm'.*mask"),
        ({"text": "\ud800"}, UnicodeError, "surrogate"),
        ({1: 2}, TypeError, "must be a str"),
        ({"": 1}, gpupool.InvalidError, "1 to 255 bytes"),
        ({"a\0b": 1}, ValueError, "null"),
        ({"jpeg": bytes(MIB)}, gpupool.LimitError, "'jpeg'.*1 MiB.*array of uint8"),
        (dict.fromkeys(map(str, range(257))), gpupool.LimitError, "256 fields"),
        ("text", gpupool.InvalidError, "this str is not an array"),
        (object(), gpupool.InvalidError, "this object is not an array"),
        ({"gpupool.items": None}, gpupool.InvalidError, "gpupool's own"),
        ([2**53 + 1, *[0.5] * 256], gpupool.InvalidError, "rounded"),
    ],
)
def test_what_cannot_be_a_record_is_refused_and_costs_no_cell(pool, message, error, cause):
    consumer, producer = pool.consumer("c"), pool.producer("c", cell_size=100, cells=1)
    with pytest.raises(error, match=cause) as kept:  # noqa: F841 - its traceback must not hold the cell
        producer.send(message)
    producer.send({"id": 1}, timeout=0)
    assert dict(consumer.receive(timeout=0)) == {"id": 1}


def test_a_mistake_with_a_record_names_its_fields(pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", cell_size=100)
    with pytest.raises(TypeError, match="cell_size"):
        pool.producer("c")
    with pytest.raises(gpupool.InvalidError, match="does not fit in a cell_size of 3"):
        pool.producer("c", 4, cell_size=3)
    for only_a_shape in (3, 4), (3, 4, 5), 3:
        with pytest.raises(TypeError, match="'image' needs a shape and a type"):
            producer.acquire({"image": only_a_shape})
    with pytest.raises(TypeError, match="no dtype"):
        producer.acquire({"image": (3, "uint8")}, "float32")
    producer.send({"image": np.ones(2), "id": 1})
    cell = consumer.receive()
    for use in cell.numpy, cell.read, cell.__dlpack__, lambda: np.asarray(cell):
        with pytest.raises(gpupool.InvalidError, match=r"\['image', 'id'\].*no array of its own"):
            use()
    for use in lambda: pool.array(cell), lambda: ForkingPickler.dumps(cell):
        with pytest.raises(gpupool.InvalidError, match="would lose its fields"):
            use()
    with pytest.raises(KeyError, match=r"'image', 'id'.*no field 'img'"):
        cell["img"]
    with pytest.raises(gpupool.InvalidError, match="read-only"):
        cell["id"] = 2
    assert pickle.loads(ForkingPickler.dumps(dict(cell)))["image"].numpy().tolist() == [1, 1]
    cell.close()
    with pytest.raises(gpupool.ClosedError):
        cell["image"]


def test_a_field_holds_its_cell(pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", cell_size=8, cells=1)
    producer.send({"a": np.ones(1)})
    view = consumer.receive()["a"].numpy()
    with pytest.raises(gpupool.TimedOutError):
        producer.acquire(timeout=0)
    assert not view.flags.writeable
    del view
    producer.acquire(timeout=0)


def test_a_record_is_passed_on_whole_and_survives_its_producer_and_a_requeue(pool, link, device):
    producer, consumer = link
    producer.send({"image": np.arange(6, dtype="i2"), "score": np.float32(0.5), "name": "cat"})
    with pool.producer("next", cell_size=100, delivery="queue", device=device) as onward, consumer.receive() as cell:
        onward.send(cell)
        asyncio.run(onward.send_async({**cell, "more": 1}))
    worker = pool.consumer("next")
    worker.receive().requeue()
    got = [(copy_of(cell["image"]).tolist(), *cell.values()[1:], cell.deliveries) for cell in worker]
    assert got == [([0, 1, 2, 3, 4, 5], 0.5, "cat", 2), ([0, 1, 2, 3, 4, 5], 0.5, "cat", 1, 1)]


def test_c_reads_and_writes_the_same_records(pool):
    library = ctypes.CDLL("libgpupool-client.so.0")
    consumer, producer = pool.consumer("c"), pool.producer("c", cell_size=100)
    data, number, text = ctypes.c_void_p(), ctypes.c_double(), ctypes.c_char_p()

    def call(name, cell, *arguments):
        assert getattr(library, f"gpupool_field_{name}")(ctypes.c_void_p(cell._handle.pointer), *arguments) == 0

    with producer.acquire() as cell:
        call("add_array", cell, b"boxes", 5, 2, (ctypes.c_uint64 * 2)(1, 2), ctypes.byref(data))
        ctypes.memmove(data, np.array([3, -4], "i2").tobytes(), 4)
        call("set_int", cell, b"id", ctypes.c_int64(-17))
    cell = consumer.receive()
    assert (cell["boxes"].numpy().tolist(), cell["id"]) == ([[3, -4]], -17)

    producer.send({"score": np.float32(0.5), "name": "猫"})
    cell = consumer.receive()
    call("get_float", cell, b"score", ctypes.byref(number))
    call("get_text", cell, b"name", ctypes.byref(text))
    assert (number.value, text.value.decode()) == (0.5, "猫")


def test_a_video_goes_from_ffmpeg_through_a_stage_that_adds_boxes_and_back(pool, device, tmp_path):
    ffmpeg, ctl, video = ["ffmpeg", "-nostdin", "-v", "error"], PROGRAMS / "gpupoolctl", tmp_path / "in.mp4"
    subprocess.run([*ffmpeg, "-f", "lavfi", "-i", "testsrc2=size=322x240:duration=2", video], check=True)
    decode = [*ffmpeg, "-i", video, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    expected = subprocess.run(decode, check=True, capture_output=True).stdout
    frames = np.frombuffer(expected, "u1").reshape(-1, 240, 322, 3)
    assert len({frame.tobytes() for frame in frames}) == 50

    def boxes_of(frame, number):
        return np.argwhere(frame[:, :, 0] > 200)[: number % 7].astype("f4")

    def start(*command, output=None, **options):
        with open(tmp_path / (output or "nothing"), "wb") as file:
            return subprocess.Popen(command, **{"stdout": file} | options)

    decoder = start(*decode, stdout=subprocess.PIPE)
    shape = "--shape", "240,322,3", "--dtype", "uint8"
    stages = [decoder, start(ctl, "send", "camera", *shape, "--device", device, stdin=decoder.stdout)]
    stages += [start(ctl, "receive", "marked", "--field", name, output=name) for name in ("image", "boxes", "id")]
    decoder.stdout.close()
    try:
        with pool.producer("marked", cell_size=frames[0].nbytes + 100, device=device, min_consumers=3) as producer:
            for cell in pool.consumer("camera"):
                producer.send({"image": cell, "boxes": boxes_of(copy_of(cell), cell.sequence), "id": cell.sequence})
        wait_until(lambda: all(stage.poll() is not None for stage in stages))
    finally:
        for stage in stages:
            stage.kill()
    assert [stage.wait() for stage in stages] == [0] * 5
    assert (tmp_path / "image").read_bytes() == expected
    assert (tmp_path / "boxes").read_bytes() == b"".join(boxes_of(each, i).tobytes() for i, each in enumerate(frames))
    assert (tmp_path / "id").read_text().split() == list(map(str, range(50)))
