"""The committed rules, on made-up series."""

import re

import yaml

from operators.tools import ROOT, RULES, output_of

CASES = ROOT / "tests" / "operators" / "rules.test.yaml"
ALERTS = [rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"] if "alert" in rule]


def test_promtool_passes_the_rules_and_their_cases():
    output_of("promtool", "check", "rules", "--lint-fatal", RULES)
    output_of("promtool", "test", "rules", CASES)


def test_every_alert_fires_in_some_case():
    checks = (
        check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]
    )
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == {a["alert"] for a in ALERTS}


def test_every_alert_has_a_runbook_that_gives_its_severity():
    sections = re.findall(
        r"^### (Rankwatch\w+)\n\n\*\*(\w+)", (ROOT / "docs" / "alerts.md").read_text(), re.M
    )
    assert sections == [(alert["alert"], alert["labels"]["severity"]) for alert in ALERTS]
    assert all(alert["annotations"]["runbook"].endswith(f"#{alert['alert'].lower()}") for alert in ALERTS)
