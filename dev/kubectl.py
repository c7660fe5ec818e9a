"""kubectl and Helm, for the one cluster of a kubeconfig."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from dev.tools import binary


class Kubectl:
    def __init__(self, kubeconfig: Path, home: Path) -> None:
        self.kubeconfig, self._home = kubeconfig, home

    def kubectl(
        self, *args: str | Path, stdin: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        return self._run("kubectl", args, stdin, check)

    def helm(
        self, *args: str | Path, stdin: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        return self._run("helm", args, stdin, check)

    def apply(self, *manifests: dict[str, Any]) -> None:
        self.kubectl(
            "apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        )

    def get(self, *args: str) -> dict[str, Any]:
        """`kubectl get`, parsed."""
        return dict(json.loads(self.kubectl("get", *args, "-o", "json").stdout))

    def environment(self) -> dict[str, str]:
        # The user's own kubectl and Helm settings could point at another cluster.
        env = {name: value for name, value in os.environ.items() if not name.startswith(("KUBE", "HELM_"))}
        return env | {"KUBECONFIG": str(self.kubeconfig), "HOME": str(self._home)}

    def _run(
        self, program: str, args: tuple[str | Path, ...], stdin: str | None, check: bool
    ) -> subprocess.CompletedProcess[str]:
        env = self.environment()
        result = subprocess.run(
            [binary(program), *args],
            input=stdin or "",
            env=env,
            capture_output=True,
            text=True,
            timeout=600,
        )
        if check and result.returncode:
            error = subprocess.CalledProcessError(
                result.returncode, result.args, result.stdout, result.stderr
            )
            error.add_note(result.stderr)
            raise error
        return result
