import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gridarena.plugins.transforms.lookup_table import TableLookup, find_blocks

CELL_COUNT, CONSTANT_COLUMN = 4, 0
TABLE = np.hstack([np.full((6, 1), 7.0), np.random.default_rng(0).random((6, 3))])


@given(st.lists(st.tuples(st.integers(0, CELL_COUNT + 1), st.integers(0, 3)), min_size=1, max_size=5), st.data())
def test_blocks_reproduce_every_value_of_the_lookup(irregular, data):
    regular = [[(cell, column) for cell in range(CELL_COUNT)] for column in range(4)]
    regular += [[(cell, column) for column in (1, CONSTANT_COLUMN, 2)] for cell in range(CELL_COUNT)]
    segments = data.draw(st.lists(st.sampled_from([irregular, *regular]), min_size=1, max_size=8))
    sources, columns = np.concatenate(segments).T
    rows = np.arange(CELL_COUNT + 2)[::-1]
    assert find_blocks(TABLE, sources, columns, CELL_COUNT)
    (values,) = TableLookup(TABLE, sources, columns, CELL_COUNT, [len(sources)])(rows[None])
    assert values.tolist() == [TABLE[rows[sources], columns].tolist()]


@pytest.mark.parametrize("is_channels_first", [False, True])
def test_an_image_with_a_constant_channel_is_one_block(is_channels_first):
    image = np.array(
        [[(cell * (column != CONSTANT_COLUMN), column) for column in range(4)] for cell in range(CELL_COUNT)]
    )
    sources, columns = (image.swapaxes(0, 1) if is_channels_first else image).reshape(-1, 2).T
    (block,) = find_blocks(TABLE, sources, columns, CELL_COUNT)
    assert (block.sources.tolist(), block.is_channels_first) == ([0, 1, 2, 3], is_channels_first)
