import ast
import importlib
import re

import pytest
import yaml

import lightning_rtx as rtx
from tests.package.scripts import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FOR_CONTRIBUTORS = [ROOT / "CONTRIBUTING.md", ROOT / "tests/simcard/README.md"]
PUBLIC = {
    "": """BatchPlan ConfigError DivergenceError ElasticityCallback ElasticityConfigError
        ElasticityError ElasticityIncompatibleWorldSize LossScaler RTXConfig RTXError RTXPrecision
        RTXStrategy Ring RingError amp_guard compute_elastic_config export_quantized""",
    ".accelerate": "RTXAccelerator",
    ".fabric": "RTXPrecision RTXStrategy",
    ".pytorch_lightning": "ElasticityCallback RTXPrecision RTXStrategy",
    ".testing": "Cause assert_loss_parity compare_losses spawn",
    ".transformers": "RTXTrainer",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_nothing_is_public_by_accident(name):
    module = importlib.import_module(f"lightning_rtx{name}")
    found = {key for key in dir(module) if key[0] != "_" and f".{key}" not in PUBLIC}
    assert found == set(module.__all__) == set(PUBLIC[name].split())


@pytest.mark.parametrize("page", PAGES + FOR_CONTRIBUTORS, ids=lambda page: page.name)
def test_links_lead_somewhere_and_configs_load(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
    for block in map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)):
        if not block.keys() & {"trainer", "strategy"}:
            assert rtx.RTXConfig(**block) != rtx.RTXConfig()
    assert page not in PAGES[1:] or f"docs/{page.name}" in PAGES[0].read_text()


def test_troubleshooting_quotes_messages_that_exist():
    sources = (ast.parse(path.read_text()) for path in (ROOT / "lightning_rtx").rglob("*.py"))
    constants = (n.value for tree in sources for n in ast.walk(tree) if isinstance(n, ast.Constant))
    messages = "\n".join(map(str, constants))
    ours = (ROOT / "docs/troubleshooting.md").read_text().partition("## From torch")[0]
    quoted = re.findall(r"^\| `(.*?)` \|", ours, re.MULTILINE)
    assert quoted
    assert [text for text in quoted if text not in messages] == []
