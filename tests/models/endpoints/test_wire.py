from contextlib import suppress

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from certmark.models.endpoints.wire import DATATYPES, Malformed, Message, decode, encode

NUMBERS = arrays(
    st.sampled_from([each for name, each in DATATYPES.items() if name not in ("BYTES", "UINT64")]),
    array_shapes(min_dims=0, max_side=3),
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists
)


@given(st.lists(st.tuples(NUMBERS, st.booleans()), max_size=3), st.text(), st.booleans())
def test_tensors_come_back_as_they_went(numbers, text, text_as_bytes):
    tensors = {str(place): array for place, (array, _) in enumerate(numbers)}
    binary = [str(place) for place, (_, as_bytes) in enumerate(numbers) if as_bytes]
    sent = {"text": np.array([text, ""], object), **tensors}
    message = encode({"id": "7"}, "inputs", sent, binary + ["text"] * text_as_bytes)
    fields, received = decode(message, "inputs")
    assert fields["id"] == "7" and list(received["text"]) == [text.encode(), b""]
    for name, array in tensors.items():
        assert received[name].dtype == array.dtype
        assert np.array_equal(received[name], array, equal_nan=True)


@given(
    st.sampled_from(list(DATATYPES)) | JSON,
    st.lists(st.integers(-1, 3), max_size=2) | JSON,
    JSON,
    st.none() | st.integers(-1, 9),
    st.binary(max_size=9),
)
def test_any_message_is_read_whole_or_refused(datatype, shape, data, size, tail):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "data": data}
    head = Message.of_json({"inputs": [tensor | {"parameters": {"binary_data_size": size}}]}).body
    body = head + (b"" if size is None else tail)
    with suppress(Malformed):
        _, tensors = decode(
            Message(body, {"inference-header-content-length": str(len(head))}), "inputs"
        )
        assert list(tensors["x"].shape) == shape and tensors["x"].dtype == DATATYPES[datatype]
        assert size in (None, len(tail))
