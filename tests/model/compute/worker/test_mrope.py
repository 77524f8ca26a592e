"""M-RoPE's positions. tests/model/compute/test_qwen_vision.py holds them to transformers'."""

from tercet.model.compute.worker.mrope import MropePositions
from tercet.model.protocol import ImageGrid

# Two tokens of text, a wide image, one token, a tall image, and text again.
MROPE = MropePositions([ImageGrid(2, rows=2, columns=3), ImageGrid(9, rows=3, columns=1)])
TIMES = [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 6, 6, 9, 10]
ROWS = [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 7, 8, 9, 10]
COLUMNS = [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 6, 6, 9, 10]


def test_any_chunk_has_the_positions_that_it_has_in_the_whole():
    for end in range(1, len(TIMES) + 1):
        for start in range(end):
            expected = [axis[start:end] for axis in (TIMES, ROWS, COLUMNS)]
            assert MROPE.between(start, end).tolist() == expected
