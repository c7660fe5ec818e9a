"""Builds the operator's parts from the flags of `run`, and runs them. Only `run` pays for these imports."""

import asyncio
import logging
from contextlib import closing
from functools import partial
from pathlib import Path

import typer
from prometheus_client import generate_latest

from triton_operator.cli import options
from triton_operator.cli.package_flags import PackageFlags
from triton_operator.cli.run_flags import (
    JobFlags,
    MirrorFlags,
    ProcessFlags,
    S3Flags,
    TenantFlags,
    TritonFlags,
    VolumeFlags,
)
from triton_operator.controller.containers import OwnContainer
from triton_operator.controller.generated_key import REPOSITORY_HEADER, GeneratedKey
from triton_operator.controller.jobs.executor import JobExecutor
from triton_operator.controller.jobs.template import JobTemplate
from triton_operator.controller.kube import ApiError, Kube
from triton_operator.controller.metrics import Metrics
from triton_operator.controller.replicas import ReplicaMonitor
from triton_operator.controller.service import FatalError, Service
from triton_operator.errors import ModelError
from triton_operator.limits import Limits
from triton_operator.mirror.feed.replica_set import replica_set
from triton_operator.mirror.feed.server import FeedServer
from triton_operator.mirror.feed.state import FeedState
from triton_operator.mirror.token import read_token
from triton_operator.prepare.deaths import Deaths
from triton_operator.prepare.executor import LocalExecutor
from triton_operator.reconcile.debounce import Debounce
from triton_operator.reconcile.environment import Runtime
from triton_operator.release import releases
from triton_operator.replicas.load_metrics import LoadMetrics
from triton_operator.repository.volume import Volume
from triton_operator.sandbox.confinement import landlock_available
from triton_operator.sandbox.runner import Sandbox
from triton_operator.sources.access import AccessPolicy
from triton_operator.sources.fetch import downloaded_bytes
from triton_operator.sources.signatures.keys import trust_in_folder
from triton_operator.sources.stores.s3.access import check_policy
from triton_operator.triton.fleet import Fleet

logger = logging.getLogger(__name__)

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Operator:
    """One operator process. The constructor exits with an error if a flag is wrong, and `run` serves until a signal."""

    def __init__(
        self,
        storage: VolumeFlags,
        process: ProcessFlags,
        tenants: TenantFlags,
        triton: TritonFlags,
        feed: MirrorFlags,
        jobs: JobFlags,
        s3: S3Flags,
    ) -> None:
        self._process, self._tenants, self._triton, self._feed, self._jobs = (
            process,
            tenants,
            triton,
            feed,
            jobs,
        )
        namespace = _own_namespace(process, tenants)
        self._policy = _access_policy(s3, tenants, namespace)
        try:
            self._volume = Volume(storage.volume, storage.repository_subpath)
            self._template = (
                JobTemplate(jobs.job_template, self._volume.root, namespace) if jobs.job_template else None
            )
            headers = options.headers(triton.triton_header)
            self._fleet = (
                Fleet(triton.triton_url or (), triton.load_timeout, headers)
                if triton.triton_url or triton.triton_service
                else None
            )
            self._feed_state = (
                FeedState(self._volume, feed.pool_urls, feed.default_pools) if feed.mirror_port else None
            )
            if feed.mirror_token_file:
                read_token(feed.mirror_token_file)
            self._kube = Kube()
        except (ValueError, ApiError) as error:
            options.fail(error)

    def run(self, packages: PackageFlags, limits: Limits, settle_time: float) -> None:
        container, mode = OwnContainer(self._kube, self._process.own_pod), self._tenants.sandbox_mode
        setup = self._setup(container, packages)
        with closing(Sandbox(mode, limits)) as sandbox:
            local = LocalExecutor(sandbox, Deaths(setup, container.killed), packages.index)
            jobs = (
                JobExecutor(self._kube, self._template, mode, self._jobs.max_jobs, local)
                if self._template
                else None
            )
            runtime = Runtime(
                self._volume,
                jobs or local,
                self._policy,
                limits,
                replica_set(self._volume, self._fleet, self._feed_state),
                Debounce(settle_time),
                setup,
                adopt_across_namespaces=self._tenants.allows_foreign_adoption,
                python=packages.python,
            )
            metrics = Metrics(
                self._volume.root, lambda: downloaded_bytes() + (jobs.downloaded_bytes if jobs else 0)
            )
            if self._fleet:
                metrics.registry.register(LoadMetrics(self._fleet))
            self._serve(runtime, metrics)

    def _serve(self, runtime: Runtime, metrics: Metrics) -> None:
        process, token = self._process, self._generated_token()
        keys = [key for key in (self._generated_repository_key(), token) if key]
        service = Service(
            self._kube,
            runtime,
            self._tenants.namespaces,
            self._monitor(),
            self._feed_state,
            keys,
            metrics,
            process.stall_time,
        )
        process.serve_health(service.health, partial(generate_latest, metrics.registry))
        self._open_feed(token)
        try:
            asyncio.run(service.run())
        except FatalError as error:
            logger.error("%s", error)
            raise typer.Exit(1) from None

    def _setup(self, container: OwnContainer, packages: PackageFlags) -> str:
        """Lists the settings that a refusal may depend on. When one of them changes, refused models are tried again."""
        settings = (
            releases(),
            self._tenants.sandbox_mode,
            landlock_available(),
            not (self._fleet or self._feed_state),
            self._template and self._template.digest,
            container.memory_limit,
            packages.python,
            (packages.package_index or "").rpartition("@")[2],  # without its credentials
        )
        return " ".join(map(str, settings))

    def _monitor(self) -> ReplicaMonitor | None:
        if not self._fleet:
            return None
        urls, service = self._triton.triton_url or (), self._triton.triton_service
        mirrors = self._feed_state.mirrors if self._feed_state else None
        pool_urls = self._feed_state.pool_urls if self._feed_state else None
        return ReplicaMonitor(self._fleet, self._kube, urls, service, self._volume, mirrors, pool_urls)

    def _generated_repository_key(self) -> GeneratedKey | None:
        if not (self._fleet and self._triton.triton_key_secret):
            return None
        use = partial(self._fleet.headers.__setitem__, REPOSITORY_HEADER)
        return GeneratedKey(
            self._kube, self._triton.triton_key_secret, self._volume.state / "repository-key", use
        )

    def _generated_token(self) -> GeneratedKey | None:
        secret = self._feed.mirror_token_secret
        return GeneratedKey(self._kube, secret, self._volume.state / "mirror-token") if secret else None

    def _open_feed(self, generated: GeneratedKey | None) -> None:
        feed = self._feed

        def token() -> str | None:
            if feed.mirror_token_file:
                return read_token(feed.mirror_token_file)
            return generated.value if generated else None

        if self._feed_state and feed.mirror_port:
            with options.opening("mirror-port", feed.mirror_host, feed.mirror_port):
                FeedServer(self._feed_state, token, feed.mirror_host, feed.mirror_port)


def _own_namespace(process: ProcessFlags, tenants: TenantFlags) -> str:
    """Returns the namespace of the operator's pod. Outside a pod, the first watched namespace stands in for it."""
    if _OWN_NAMESPACE.exists():
        return _OWN_NAMESPACE.read_text().strip()
    return process.own_pod.partition("/")[0] if process.own_pod else [*tenants.namespaces, "default"][0]


def _access_policy(s3: S3Flags, tenants: TenantFlags, namespace: str) -> AccessPolicy:
    policy = AccessPolicy(
        s3.s3_endpoint,
        s3.s3_region,
        s3.s3_ca_file,
        s3.s3_secret_dir,
        tuple(tenants.allowed_endpoint or ()),
        tuple(tenants.allowed_bucket or ()),
        tenants.lends_identity,
        own_namespace=namespace,
        own_secrets=tuple(tenants.own_secret or ()),
        trusted_keys=tenants.trusted_keys,
    )
    if tenants.trusted_keys:
        trust = trust_in_folder(tenants.trusted_keys)
        logger.log(logging.INFO if trust.keys else logging.WARNING, "%s", trust.description)
    try:
        check_policy(policy)
    except ModelError as error:
        options.fail(f"The --s3-* flags or the AWS_* variables are wrong. {error}")
    return policy
