import re

import pytest

from hack.kubectl import OPERATOR_NAMESPACE, install_operator, kubectl
from tests.cluster.fleet import Fleet


@pytest.fixture(scope="session", autouse=True)
def operator():
    install_operator()


@pytest.fixture(autouse=True)
def operator_log(request):
    """Shown when a test fails. A traceback there fails the test: a retry may have hidden it."""
    yield
    log = kubectl("logs", "-n", OPERATOR_NAMESPACE, "deployment/weightsync")
    print(log[-8000:])
    assert "Traceback" not in log


@pytest.fixture
def fleet(request, models, tmp_path):
    """A namespace of its own, for a WeightSync whose engines are test doubles."""
    namespace = re.sub("[^a-z0-9]+", "-", request.node.name.lower()[5:])[-60:].strip("-")
    kubectl("create", "namespace", namespace)
    yield Fleet(namespace, models)
    print(kubectl("get", "weightsyncs", "-n", namespace, "-o", "jsonpath={.items[*].status}"))
    kubectl("delete", "namespace", namespace, "--wait=false")
