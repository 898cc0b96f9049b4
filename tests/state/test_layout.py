import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from surestep.state.layout import Layout, overlaps_itself
from tests.support import LAYOUTS, laid_out


@pytest.mark.parametrize("kind", LAYOUTS)
def test_boxes_hold_every_run_in_memory_order(kind):
    tensor = laid_out(torch.arange(24).view(2, 3, 1, 4), kind)
    layout = Layout.of(tensor)
    walked = layout.flat(layout.empty(tensor.dtype, tensor.device).copy_(tensor)).tolist()
    for start, stop in itertools.combinations_with_replacement(range(25), 2):
        boxes = layout.boxes(tensor, start, stop)
        assert [x for box in boxes for x in box.flatten().tolist()] == walked[start:stop]


def test_strides_of_size_one_dimensions_do_not_matter():
    weight = torch.empty(128, 128, 1, 1)
    grad = weight.as_strided(weight.shape, (128, 1, 128, 128))
    assert Layout.of(grad) == Layout.of(weight)
    assert Layout.of(weight).is_dense(grad)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), min_size=1, max_size=3))
def test_overlap_is_found_exactly(dims):
    tensor = torch.arange(100).as_strided(*zip(*dims))
    assert overlaps_itself(tensor) == (len(tensor.unique()) < tensor.numel())
