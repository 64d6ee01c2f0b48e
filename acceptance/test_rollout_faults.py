"""A rollout that is paused or has failed is never taken for anything else."""

import pytest
from jobs import block, deployment, fresh, group, job, start, stays, task, update
from lab import until


@pytest.fixture
def agent(lab):
    return lab.host("one").agent(server=True, client=True).wait_ready()


def test_an_unchanged_job_whose_rollout_failed_fails_again(agent):
    hcl = job("web", group(update(health_check="manual"), task()))
    agent.submit(hcl)
    agent.cli("deployment", "fail", "-detach", deployment(agent, "web", 0, "running")["ID"])
    done = agent.cli("job", "run", agent.host.write("web.hcl", hcl), check=False)
    assert done.returncode == 1 and "failed" in done.stdout + done.stderr


@pytest.mark.beyond("its client never hears of a pause")
def test_the_healthy_deadline_does_not_run_while_paused(agent):
    gate = agent.host.folder / "gate"
    wait = f"until [ -e {gate} ]; do sleep 0.1; done"
    init = task(wait, block("lifecycle", hook="prestart"), name="init")
    (alloc,) = start(agent, "web", update(healthy_deadline="5s"), init, task())
    rollout = deployment(agent, "web", 0, "running")["ID"]
    agent.cli("deployment", "pause", rollout)

    def verdict():
        return (fresh(agent, alloc).get("DeploymentStatus") or {}).get("Healthy")

    stays(lambda: verdict() is None, "no verdict", 6)
    agent.cli("deployment", "resume", "-detach", rollout)
    gate.touch()
    until(verdict, "a healthy allocation")


def test_scaling_policies_are_listed_and_shown(agent):
    start(agent, "web", block("scaling", min=1, max=7), task())
    row = agent.cli("scaling", "policy", "list", "-job", "web").stdout.splitlines()[1].split()
    assert row[1:3] == ["true", "horizontal"] and "Job:web" in row[3]
    assert "Max     = 7" in agent.cli("scaling", "policy", "info", row[0]).stdout
