"""Functions and layers on a cluster of local processes."""

import dask.array as da
import pytest
from dask.distributed import Client

import ndnn
import reference
from accuracy import assert_close


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with Client(
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False},
    ):
        yield


def test_map_blocks_over_a_batch(draw):
    x, unit = draw.array((6, 8, 12, 12)), draw.unit(8, 8, (3, 3), padding=1)
    y = da.from_array(x, chunks=(2, -1, -1, -1)).map_blocks(ndnn.ResNetBasicBlock(unit, unit), meta=x[:0])
    y = y.map_blocks(ndnn.max_pool, kernel_size=2, chunks=(2, 8, 6, 6), meta=x[:0])
    assert_close(y.compute(), reference.max_pool(reference.resnet_basic_block(x, unit, unit), 2), bound=2e-5)


def test_map_overlap_over_the_tiles_of_an_image(draw):
    x, weight = draw.array((40, 50, 8)), draw.weight(8, 8, (3, 3))
    window, tiles = (
        {"padding": 1, "data_format": "HWC"},
        {"depth": (1, 1, 0), "boundary": "none", "meta": x[:0, :0, :0]},
    )
    y = da.from_array(x, chunks=(16, 20, -1)).map_overlap(ndnn.Conv(weight, **window), **tiles)
    y = y.map_overlap(ndnn.avg_pool, kernel_size=3, stride=1, **window, **tiles)
    assert_close(y.compute(), reference.avg_pool(reference.conv(x, weight, **window), 3, 1, **window))
