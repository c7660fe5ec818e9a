"""The pipeline with a feed, and mirrors in the test's own process. Each has a real Triton."""

import threading
from contextlib import ExitStack, closing, suppress

import pytest

from dev.process import HOST, free_port, wait_until
from dev.triton import Triton
from tests.support.pipeline import Pipeline
from triton_operator.cancellation import Cancellation, Cancelled
from triton_operator.mirror.feed.server import FeedServer
from triton_operator.mirror.feed.state import FeedState
from triton_operator.mirror.sidecar import service
from triton_operator.mirror.sidecar.client import FeedClient
from triton_operator.repository.volume import Volume
from triton_operator.triton import processes
from triton_operator.triton.fleet import Fleet

TOKEN = "s3cret"


class BasePod:
    """What both kinds of pod do. A subclass has `name`, `triton` and `why_not_ready`."""

    def await_ready(self):
        wait_until(lambda: not self.why_not_ready, what=f"{self.name} to be ready")
        return self

    def serves(self):
        return self.triton.ready_models()


class Pod(BasePod):
    """A Triton with a volume of its own, and its mirror."""

    def __init__(self, name, pool, feed_url, token_file, folder):
        self.name, self.pool, self.feed_url, self.token_file = name, pool, feed_url, token_file
        self.root, self.repository = folder / name, folder / name / "repository"
        self.triton = Triton(self.repository, folder / f"{name}-triton")
        self._stop, self.load_timeout = None, 60

    def start_mirror(self, **options):
        self.volume, self._stop = Volume(self.root), Cancellation()
        feed = FeedClient(self.feed_url, self.token_file, self.name)
        self.sidecar = service.Sidecar(
            feed, self.volume, Fleet([self.triton.address], self.load_timeout), self.pool, **options
        )
        self._thread = threading.Thread(target=self.sidecar.run, args=(self._stop,), daemon=True)
        self._thread.start()
        return self

    def stop_mirror(self):
        if self._stop:
            self._stop.cancel()
            self._thread.join()
            # A real mirror's passes end with its process.
            wait_until(lambda: not any(each.running for each in list(self.sidecar._models.values())))
            self.volume.close()
            self._stop = None

    @property
    def why_not_ready(self):
        return self.sidecar.health.not_ready

    def probe(self):
        return self.why_not_ready


class FeedPipeline(Pipeline):
    def __init__(self, root, *others):
        self.port, self.server, self.every_model_pools = free_port(), None, ()
        self.feed_url, self.token_file = f"http://{HOST}:{self.port}", root.with_name("token")
        self.token_file.write_text(TOKEN)
        self._pods, self._over = ExitStack(), Cancellation()
        super().__init__(root, *others)

    def restart(self):
        if self.server:
            self.server.close()
        super().restart()
        feed = FeedState(self.runtime.volume, {"gpu": "http://gpu:8000"}, self.every_model_pools)
        self.use_replicas(feed)
        self.runtime.volume.open()
        feed.mirrors.restore()
        self.feed, self.token, first = feed, TOKEN, not self.server
        self.server = FeedServer(feed, lambda: self.token, HOST, self.port)
        wait_until(lambda: feed.mirrors.complete, what="the mirrors to call again")
        if first:
            self._ticks = threading.Thread(target=self._tick, daemon=True)
            self._ticks.start()

    def go_down(self):
        """Makes the feed answer no call, until `restart`."""
        self.token = None
        self.feed.mirrors.touch()

    def stop_ticking(self):
        self._over.cancel()
        self._ticks.join()

    def _tick(self):
        with suppress(Cancelled):
            while True:
                self._note_cluster()
                self.feed.mirrors.changed_models()
                self._over.sleep(0.05)

    def _note_cluster(self):
        self.feed.note_cluster({each.model_name for each in list(self.resources.values())} - self._deleting)

    _deleting = frozenset()

    def delete(self, name):
        self._deleting = {name}
        super().delete(name)
        self._deleting = frozenset()

    def new_pod(self, name, pool="default", feed_url=None):
        pod = Pod(name, pool, feed_url or self.feed_url, self.token_file, self.root.parent)
        pod.load_timeout = self.load_timeout
        self._pods.enter_context(pod.triton)
        self._pods.callback(pod.stop_mirror)
        return pod

    def start_pod(self, name):
        return self.new_pod(name).start_mirror()

    def pod(self, name, pool="default", feed_url=None):
        """Starts a pod, and waits until the operator knows that it takes traffic."""
        pod = self.new_pod(name, pool, feed_url).start_mirror().await_ready()
        wait_until(lambda: any(each.name == name and each.takes_traffic for each in self.feed.mirrors.all()))
        return pod

    def shut_down(self):
        self._pods.close()
        self.stop_ticking()
        self.server.close()


@pytest.fixture
def fed(needs_triton, minio, bucket, sandbox, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(service, "CHECK_SECONDS", 0.5)
    monkeypatch.setattr(processes, "CHECK_SECONDS", 0.5)
    credentials = minio.environment() | {"AWS_ENDPOINT_URL": minio.endpoint}
    with closing(FeedPipeline(tmp_path / "volume", bucket, credentials, sandbox)) as running:
        yield running
        running.shut_down()
    assert not [record for record in caplog.get_records("call") if record.exc_info]
