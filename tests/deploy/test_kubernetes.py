"""deploy/kubernetes.yaml, against Kubernetes' schema and the server's own settings."""

import httpx
import kubernetes_validate
import pytest
import yaml

from app.api.routes.health import LIVE_PATHS, READY_PATHS
from app.runtime.process import CLOSE_TIMEOUT
from app.server import Server
from app.settings import Settings, variable_name
from tests.deploy.programs import DEPLOY

DOCUMENTS = {d["kind"]: d for d in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}
POD = DOCUMENTS["Deployment"]["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]
VERSION = "1.34"


@pytest.fixture
def settings(monkeypatch):
    for variable in CONTAINER["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "from-a-secret"))
    return Settings(model=CONTAINER["args"][-1])


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_a_document_fits_the_schema(kind):
    assert kubernetes_validate.validate(DOCUMENTS[kind], VERSION, strict=True)


def test_the_schema_check_catches_a_misspelt_field():
    service = DOCUMENTS["Service"]
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(service | {"spec": {"selectors": {}}}, VERSION, strict=True)


def test_the_variables_are_settings_that_agree_with_the_pod(settings):
    ours = {v["name"] for v in CONTAINER["env"] if v["name"].startswith("LORAPLEX_")}
    assert ours <= set(map(variable_name, Settings.model_fields))
    assert settings.port == CONTAINER["ports"][0]["containerPort"]
    assert {str(p) for p in settings.adapters} < {m["mountPath"] for m in CONTAINER["volumeMounts"]}


def test_the_probes_use_routes_that_need_no_key():
    assert CONTAINER["startupProbe"]["httpGet"]["path"] in READY_PATHS
    assert CONTAINER["readinessProbe"]["httpGet"]["path"] in READY_PATHS
    assert CONTAINER["livenessProbe"]["httpGet"]["path"] in LIVE_PATHS


def test_the_grace_period_outlasts_a_drain(settings):
    drain = settings.drain_delay + settings.drain_timeout + CLOSE_TIMEOUT
    assert POD["terminationGracePeriodSeconds"] > drain


def test_a_rollout_waits_for_as_long_as_a_pod_may_take_to_stop_and_start():
    probe = CONTAINER["startupProbe"]
    longest = (
        POD["terminationGracePeriodSeconds"] + probe["periodSeconds"] * probe["failureThreshold"]
    )
    assert DOCUMENTS["Deployment"]["spec"].get("progressDeadlineSeconds", 600) > longest


async def test_only_the_routers_metrics_need_no_key(settings):
    """The server has not started, so a request that passes the check of its key gets a 503."""
    transport = httpx.ASGITransport(Server(settings, make_engine=None))
    async with httpx.AsyncClient(transport=transport, base_url="http://pod") as pod:
        assert (await pod.get("/metrics/router")).status_code == 503
        for path in "/metrics", "/dashboard/data", "/v1/models":
            assert (await pod.get(path)).status_code == 401
