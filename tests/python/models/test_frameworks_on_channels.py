"""What real libraries make, sent as records; and received cells, given to those libraries."""

import io

import gpupool
import numpy as np
import PIL.Image
import pytest
import torch
from transformers import BatchEncoding


@pytest.fixture
def pass_on(pool, device):
    producer, consumer = pool.producer("c", cell_size=4096, device=device), pool.consumer("c")

    def send_and_receive(message):
        producer.send(message, timeout=0)
        return consumer.receive(timeout=0)

    return send_and_receive


def assert_same(arrived, tensor):
    expected = bytes(tensor.detach().contiguous().flatten().view(torch.uint8).tolist())
    assert (f"torch.{arrived.dtype}", arrived.shape, arrived.read()) == (str(tensor.dtype), tensor.shape, expected)


def test_tensors_of_every_kind_arrive_in_any_container(pass_on):
    base = torch.arange(6.0).reshape(2, 3)
    tensors = base.bfloat16().T, base[1, 1], torch.zeros(0, 4), base.clone().requires_grad_() * 2, base > 2
    for arrived, sent in zip(pass_on(tensors), tensors, strict=True):
        assert_same(arrived, sent)
    for pair in [(each, each) for each in tensors]:
        for arrived, sent in zip(pass_on(pair), pair, strict=True):
            assert_same(arrived, sent)
    assert_same(pass_on(BatchEncoding({"input_ids": [[1, 2], [3, 4]]}))["input_ids"], torch.tensor([[1, 2], [3, 4]]))


def test_images_are_arrays_unless_they_have_a_palette(pass_on):
    image, jpeg = PIL.Image.fromarray(np.arange(18, dtype="u1").reshape(2, 3, 3)), io.BytesIO()
    image.save(jpeg, "JPEG")
    cell = pass_on({"image": image, "jpeg": jpeg.getvalue(), "large": jpeg.getbuffer()})
    assert (cell["image"].shape, cell["image"].read()) == ((2, 3, 3), image.tobytes())
    assert cell["jpeg"] == cell["large"].read() == jpeg.getvalue()
    grey, label = pass_on((image.convert("L"), 7))
    assert (grey.read(), label) == (image.convert("L").tobytes(), 7)
    for message in (paletted := image.convert("P")), {"image": paletted}, [paletted, paletted]:
        with pytest.raises(gpupool.InvalidError, match="palette"):
            pass_on(message)


@pytest.mark.parametrize("device", ["host"])
def test_a_plain_cell_is_an_array_to_numpy_though_it_has_items(pass_on):
    frame = np.arange(6, dtype="f4").reshape(2, 3)
    cell = pass_on(frame)
    for combine in np.stack, np.array, np.concatenate:
        np.testing.assert_array_equal(combine([cell, cell]), combine([frame, frame]), strict=True)
