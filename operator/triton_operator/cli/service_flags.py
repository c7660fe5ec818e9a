"""The flags of every command that runs until it is stopped: `run`, `mirror` and `gateway`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from triton_operator.cli import logs, options

if TYPE_CHECKING:
    from triton_operator.health import Health


@dataclass(frozen=True)
class ServiceFlags:
    """A process's health port and its log."""

    health_port: options.HealthPort = None
    health_host: options.HealthHost = "127.0.0.1"
    log_format: logs.LogFormat = logs.LogFormat.TEXT
    log_level: logs.LogLevel = logs.LogLevel.INFO

    def configure_logs(self) -> None:
        logs.configure(self.log_format, self.log_level)

    def serve_health(self, health: "Health", metrics: Callable[[], bytes]) -> None:
        """Opens the health port, if there is one."""
        from triton_operator.health import serve

        if self.health_port:
            with options.opening("health-port", self.health_host, self.health_port):
                serve(health, metrics, self.health_host, self.health_port)
