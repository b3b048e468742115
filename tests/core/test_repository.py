import ast
import io
import re
import typing
import zipfile

import yaml

import weightsync
from hack.lab import REPO
from weightsync.errors import Reason
from weightsync.operator.launch import BOOTSTRAP, bundle


def test_the_operator_folder_does_not_shadow_the_standard_library():
    assert not (REPO / "operator" / "__init__.py").exists()


def test_the_chart_and_the_package_have_one_version():
    chart = yaml.safe_load((REPO / "charts/weightsync/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == weightsync.__version__


def test_every_reason_is_explained():
    page = (REPO / "docs/status.md").read_text()
    assert [reason for reason in typing.get_args(Reason) if f"`{reason}`" not in page] == []


def test_links_in_the_docs_lead_somewhere():
    for page in [REPO / "README.md", *REPO.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_bundle_is_small_and_written_for_python_3_10():
    assert len(bundle()) < 1 << 20
    archive = zipfile.ZipFile(io.BytesIO(bundle()))
    assert not [name for name in archive.namelist() if re.search("/(operator|cli)/", name)]
    for source in [BOOTSTRAP, *(archive.read(n) for n in archive.namelist() if n.endswith(".py"))]:
        ast.parse(source, feature_version=(3, 10))
