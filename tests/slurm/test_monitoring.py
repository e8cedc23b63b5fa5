"""etc/monitoring/, in a real Prometheus that scrapes a sandbox."""

import json
import re
import socket
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml
from support.holding import seen_holding

CHECKOUT = Path(__file__).parents[2]
ALERTS = CHECKOUT / "etc/monitoring/alerts.yml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((CHECKOUT / "etc/monitoring/grafana.json").read_text())
QUERIES = {
    (panel["title"], target.get("legendFormat")): target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
GIB = 1 << 30


def test_each_alert_fires_when_it_should_and_only_then():
    cases = CHECKOUT / "tests/data/alerts_test.yml"
    subprocess.run(["promtool", "test", "rules", cases], check=True)
    assert set(re.findall(r'alertname="(\w+)"', cases.read_text())) == {rule["alert"] for rule in RULES}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@pytest.mark.slow
def test_every_query_has_an_answer(make_cluster):
    agent, server = free_address(), free_address()
    c = make_cluster(nodes=1, fraction={"metrics_listen": agent})
    job = {"job_name": "slurm-fraction", "static_configs": [{"targets": [agent]}]}
    every = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    settings = {"global": every, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
    options = [f"--config.file={c.write('prometheus.yml', yaml.safe_dump(settings))}"]
    options += [f"--storage.tsdb.path={c.dir}/prometheus", f"--web.listen-address={server}"]
    prometheus = c.popen("prometheus", *options, user=c.admin, stderr=subprocess.DEVNULL)

    def ask(expression, node=".+"):
        query = urllib.parse.urlencode({"query": expression.replace("$node", node)})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://{server}/api/v1/query?{query}") as answer:
                return json.load(answer)["data"]["result"]
        except OSError as error:
            if getattr(error, "code", 503) != 503:
                raise
            return []  # It is still starting.

    def value(title, legend=None):
        [sample] = ask(QUERIES[title, legend])
        return float(sample["value"][1])

    try:
        held = c.sbatch("--gres=gpu_mem:20G", script=seen_holding(5, "--busy") + "wait")
        c.wait_output(held, "seen")
        for (title, legend), expression in QUERIES.items():
            samples = c.wait_for(lambda expression=expression: ask(expression), f"{title}: {expression}")
            assert set(re.findall(r"{{(\w+)}}", legend or "")) <= samples[0]["metric"].keys()
            assert "$node" not in expression or not ask(expression, node="another")
        for rule in RULES:
            for name in re.findall(r"slurm_fraction_\w+", rule["expr"]):
                assert set(re.findall(r"\$labels\.(\w+)", str(rule))) <= ask(name)[0]["metric"].keys()
        variable = DASHBOARD["templating"]["list"][1]["query"]
        name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
        assert {sample["metric"][label] for sample in ask(name)} == {"n1"}

        assert [value(title) for title in ("Fractions", "GPUs shared", "Unfit GPUs")] == [1, 1, 0]
        assert value("GPU memory", "Allocated to fractions") == 20 * GIB
        assert value("Memory allocated") == pytest.approx(20 / 160, rel=0.05)
        c.wait_for(lambda: 14 * GIB < value("Jobs with the most spare memory", "Job {{job_id}}") <= 15 * GIB)
        assert not ask("ALERTS")

        c.stop("agent-n1")
        c.wait_for(lambda: ask('ALERTS{alertname="SlurmFractionAgentDown"}'), "the alert")
        assert value("Agents down") == 1
    finally:
        prometheus.kill()
