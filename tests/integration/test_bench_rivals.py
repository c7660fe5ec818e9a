import pytest

from dev.bench.downloaders import Job
from dev.proxy import Proxy

pytestmark = pytest.mark.slow

SIZE = 80 << 20


@pytest.mark.parametrize(("tool", "ranges"), [("s5cmd", 5), ("rclone", 2)])
def test_a_rival_splits_a_far_file_into_more_ranges_than_by_default(minio, bucket, tmp_path, tool, ranges):
    bucket.put("m/a.bin", bytes(SIZE))
    with Proxy(minio.endpoint) as proxy:
        job = Job(minio, proxy.endpoint, bucket.uri("m"), tmp_path, far=True)
        job.run(tool)
    assert job.pulled_bytes(tool) == SIZE
    assert len(proxy.downloads) >= ranges
