"""`run`: the operator."""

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
from triton_operator.limits import Limits


def run(
    storage: VolumeFlags,
    process: ProcessFlags,
    tenants: TenantFlags,
    triton: TritonFlags,
    feed: MirrorFlags,
    jobs: JobFlags,
    s3: S3Flags,
    packages: PackageFlags,
    limits: Limits,
    settle_time: options.SettleTime = "30s",  # type: ignore[assignment]
) -> None:
    """Run the operator, in a pod or with KUBECONFIG. Every flag is also a TRITON_OPERATOR_* variable."""
    from triton_operator.cli.operator import Operator

    process.configure_logs()
    Operator(storage, process, tenants, triton, feed, jobs, s3).run(packages, limits, settle_time)
