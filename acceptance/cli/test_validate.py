"""`job validate` passes what could run, and nothing else."""

import pytest
from jobs import (
    IDLE,
    block,
    group,
    job,
    start,
    status_of,
    task,
    template,
    tidy,  # noqa: F401
)

only_on_the_node = pytest.mark.beyond("Nomad finds it only on the node")
UNCLOSED = task("true", template('{{ range service "db" }} never closed'))


def validate(agent, *blocks):
    file = agent.host.write("mistake.nomad.hcl", job("checked", group(*blocks)))
    done = agent.cli("job", "validate", file, check=False)
    return done.returncode, done.stdout + done.stderr


@only_on_the_node
@pytest.mark.parametrize(
    "word, mistake",
    [
        ("comand", block('task "main"', block("config", comand="/bin/true"), driver="exec")),
        ("template", UNCLOSED),
        ("nosuch", task("true", template("{{ nosuch 1 }}"))),
        ("schedule", task("true", block("schedule", block("cron", start="0 9 * * *", end="0 17")))),
    ],
    ids=["exec-key", "template", "function", "absent-feature"],
)
def test_validate_names_a_mistake_that_no_node_would_accept(dev, word, mistake):
    """As for a container's keys, `job validate` names what would fail on every node."""
    code, said = validate(dev, mistake)
    assert code == 1 and word in said.lower() and "mistake.nomad.hcl:" in said, said


@only_on_the_node
def test_a_template_that_does_not_parse_is_not_submitted(dev):
    text = job("unclosed", group(UNCLOSED))
    assert dev.submit(text, check=False).returncode == 1
    parsed = dev.put("/v1/jobs/parse", {"JobHCL": text})
    assert status_of(dev.put, "/v1/jobs", {"Job": parsed}) == 400


@only_on_the_node
def test_validate_warns_of_a_driver_that_no_node_has(dev):
    code, said = validate(dev, task(driver="dokcer"))
    assert code == 0 and 'no node has the driver "dokcer"; did you mean "docker"' in said, said
    assert "no node" not in validate(dev, task())[1]


def test_a_tasks_restart_attempts_need_not_fit_its_interval(dev):
    """Public jobs use this to restart one task for ever."""
    for_ever = block("restart", attempts=40, delay="10s", interval="2m", mode="fail")
    start(dev, "exporter", task(IDLE, for_ever))
