"""The alerts, the Grafana dashboard and the manual say what the one table says."""

import json
import re
from typing import get_args

import pytest
import yaml

from app.observability.remedies import (
    REMEDIES,
    QueueLimit,
    queue_limit_in,
    queue_message,
    remedy_for,
)
from app.settings import Settings, flag_name
from engines.protocol import Limit
from tests.support.server import ROOT

ALERTS = {"LoraplexAdmissionBlocked": get_args(Limit), "LoraplexQueueFull": get_args(QueueLimit)}


def flags_in(remedy):
    return set(re.findall(r"--[a-z-]+", str(remedy)))


def test_every_limit_has_a_remedy_whose_flags_exist():
    assert set(REMEDIES) == {*get_args(Limit), *get_args(QueueLimit)}
    for remedy in REMEDIES.values():
        assert flags_in(remedy)
        assert flags_in(remedy) <= set(map(flag_name, Settings.model_fields))


@pytest.mark.parametrize("alert", ALERTS)
def test_an_alert_gives_each_of_its_limits_remedy(alert):
    rules = yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"][0]["rules"]
    (text,) = [rule["annotations"]["description"] for rule in rules if rule["alert"] == alert]
    branches = re.findall(r'if eq \$labels.reason "(\w+)" -}} (.*?) {{- end', text)
    assert dict(branches) == {reason: str(REMEDIES[reason]) for reason in ALERTS[alert]}


def test_grafana_and_the_manual_give_every_remedy():
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    descriptions = " ".join(panel.get("description", "") for panel in panels)
    manual = (ROOT / "docs/metrics.md").read_text().replace("`", "")
    for reason, remedy in REMEDIES.items():
        assert f"{reason}: {remedy.action}." in descriptions
        assert f"| {reason} | {remedy.limit} | {remedy.action} |" in manual


def test_flags_that_would_not_help_are_left_out():
    assert flags_in(remedy_for("kv_cache", {"device": "cpu"})) == {"--kv-cache-memory"}
    assert "--gpu-memory-utilization" in flags_in(remedy_for("kv_cache", {"device": "cuda"}))
    assert "--max-loras" not in flags_in(remedy_for("adapter_memory", {"max_loras": ""}))
    full = remedy_for("adapter_memory", {"max_loras": 2}, places_full=True)
    assert (flags_in(full), full.value) == ({"--max-loras"}, "2")


def test_a_429_is_known_by_its_released_words_whatever_the_adapter_is_called():
    assert queue_limit_in("The queue is full: 3 waiting (--max-queue). Retry shortly.") == "queue"
    cause = "The queue for 'a (--max-queue). Retry shortly.' is full: 2 waiting"
    released = f"{cause} (--max-queue-per-adapter). Retry shortly."
    assert queue_message(cause, "adapter_queue") == released
    assert queue_limit_in(released) == "adapter_queue"
    assert queue_limit_in("The server is shutting down.") is None
