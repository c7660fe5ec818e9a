from triton_operator.controller.jobs.states import may_write, work_ended
from triton_operator.controller.jobs.template import COMMAND


def pod(phase, **states):
    return {
        "metadata": {},
        "spec": {"containers": [{"name": "mesh"}, {"name": "prepare", "command": COMMAND}]},
        "status": {
            "phase": phase,
            "containerStatuses": [{"name": name, "state": {state: {}}} for name, state in states.items()],
        },
    }


def test_a_sidecar_neither_ends_nor_prolongs_the_work():
    assert work_ended(pod("Running", mesh="running", prepare="terminated"))
    assert not work_ended(pod("Running", mesh="terminated", prepare="running"))


def test_only_a_pod_that_has_ended_cannot_write():
    phases = ("Pending", "Running", "Unknown", "Succeeded", "Failed")
    assert [may_write(pod(phase)) for phase in phases] == [True, True, True, False, False]
