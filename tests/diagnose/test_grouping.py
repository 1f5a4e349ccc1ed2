import itertools

import pytest

from manybuild.diagnose.grouping import describe_common_axes

MATRIX = [
    {"python": python, "accel": accel}
    for python, accel in itertools.product(
        ["3.11", "3.12", "3.13"], ["cpu", "cuda-12.8", "cuda-13.0"]
    )
]


@pytest.mark.parametrize(
    ("failed_indexes", "expected"),
    [
        ([2, 5, 8], "all and only cuda-13.0"),
        ([1, 2, 4, 5, 7, 8], "all and only cuda"),
        ([1, 2], "all and only python 3.11 with cuda"),
        (range(6), "all and only python 3.11 and python 3.12"),
        ([2, 5], "only cuda-13.0, but not all of it"),
        ([0, 4], ""),
        (range(9), "every variant"),
    ],
)
def test_common_axes_of_failed_variants(failed_indexes, expected):
    other_axes = [axes for index, axes in enumerate(MATRIX) if index not in failed_indexes]
    assert describe_common_axes([MATRIX[index] for index in failed_indexes], other_axes) == expected
