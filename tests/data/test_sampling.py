import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from certmark.data.images import Images
from certmark.data.sampling import limited, sample_order


def blank(labels, count=None):
    pixels = np.zeros((count or len(labels), 1, 1, 1), np.uint8)
    return Images.of(pixels, None if labels is None else np.array(labels))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.integers(1, 70))
def test_a_larger_sample_extends_a_smaller_whatever_the_classes_are_called(labels, limit):
    images = blank(labels)
    order, (sample, places) = sample_order(images), limited(images, limit)
    assert sorted(order) == limited(images, None)[1].tolist() == [*range(len(labels))]
    assert places.tolist() == sorted(order[:limit]) == sample.rows.tolist()
    assert sample.labels.tolist() == [labels[at] for at in places]
    assert np.array_equal(sample_order(blank([9 - each for each in labels])), order)


def test_every_sample_holds_the_classes_in_proportion():
    sizes = np.array([500, 300, 150, 40, 10])
    labels = np.repeat(np.arange(5), sizes)
    counts = np.eye(5)[labels[sample_order(blank(labels))]].cumsum(0)
    assert np.abs(counts - np.arange(1, 1001)[:, None] * sizes / 1000).max() < 2
    even = np.repeat(np.arange(10), 50)
    assert np.bincount(limited(blank(even), 30)[0].labels).tolist() == [3] * 10


def test_no_part_of_sorted_data_is_favoured():
    for labels in None, np.arange(10_000) // 5000, np.arange(10_000) // 2:
        _, places = limited(blank(labels, 10_000), 1000)
        assert np.abs(np.bincount(places // 2500) - 250).max() < 60
        assert abs(np.sum(places % 2) - 500) < 70


def test_classes_too_small_for_a_place_each_get_their_share_together():
    labels = np.concatenate([np.zeros(5000, int), np.arange(1, 5001)])
    assert abs(np.sum(limited(blank(labels), 400)[0].labels > 0) - 200) < 35


def test_the_order_that_stored_certificates_depend_on_stays():
    assert sample_order(blank(None, 8)).tolist() == [4, 3, 7, 2, 6, 1, 5, 0]
    assert sample_order(blank([0, 0, 0, 0, 1, 1, 2, 2])).tolist() == [7, 3, 4, 2, 6, 1, 5, 0]
