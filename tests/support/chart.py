import json
import subprocess

import yaml

from dev.chart import CHART
from dev.tools import binary


def render(values):
    """The chart's manifests by (kind, name), for a release "serving" in the namespace "ml"."""
    values = {"crd": {"install": False}} | values
    command = [binary("helm"), "template", "serving", CHART, "-n", "ml", "-f", "-"]
    result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if result.returncode:
        raise ValueError(result.stderr)
    return {(m["kind"], m["metadata"]["name"]): m for m in yaml.safe_load_all(result.stdout) if m}
