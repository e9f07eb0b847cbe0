"""Time limits while matrixkit itself is suspended, as by Ctrl-Z."""

import pytest
from support.judging import check_limits_go_by_the_cells_own_time


@pytest.mark.parametrize("place", ["host", "container", "ssh"], indirect=True)
def test_limits_go_by_the_cells_own_time(checkout, place):
    check_limits_go_by_the_cells_own_time(checkout, place)
