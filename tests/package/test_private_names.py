"""`_compat` holds every private name of the frameworks, and each of those exists."""

import ast
import importlib
import pkgutil
import re

import lightning as L
import pytest
import torch

import lightning_rtx as rtx
from lightning_rtx import _compat
from tests.package.scripts import ROOT

STANDARD = {"_make", "_replace", "_fields", "_asdict", "_exit", "_current_frames"}
"""These are public in the standard library."""


def test_every_declared_name_exists():
    for module in pkgutil.iter_modules(_compat.__path__, f"{_compat.__name__}."):
        importlib.import_module(module.name)
    frameworks = {owner.partition(".")[0] for owner, _ in _compat.USED}
    assert frameworks >= {"torch", "lightning", "pytorch_lightning", "accelerate", "transformers"}
    assert [each for each in sorted(_compat.USED) if not _compat.exists(*each)] == []


def test_a_missing_name_fails_with_the_frameworks_name_and_version(monkeypatch):
    monkeypatch.setattr(_compat, "USED", set())
    message = "needs {}._gone, which {} {} does not have"
    in_torch = re.escape(message.format("torch.Tensor", "torch", torch.__version__))
    with pytest.raises(rtx.RTXError, match=in_torch):
        _compat.uses("torch.Tensor", "_gone")(print)()
    gone = _compat.Private("_gone", "lightning.Trainer")

    class Overriding:
        @gone.override
        def ours(self):
            pass

    in_lightning = re.escape(message.format("lightning.Trainer", "lightning", L.__version__))
    for use in (lambda: gone(object(), None), lambda: gone.set(Overriding, 1), Overriding):
        with pytest.raises(rtx.RTXError, match=in_lightning):
            use()


def private_names(path):
    """The private names that a file defines, and those that it reads or imports."""
    defined, read = set(), set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if is_own else read).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("lightning_rtx"):
            read.update(node.module.split("."), (alias.name for alias in node.names))
    return ({name for name in names if re.match("_[A-Za-z]", name)} for names in (defined, read))


def test_no_private_name_of_a_framework_stands_outside_compat():
    paths = [path for path in (ROOT / "lightning_rtx").rglob("*.py") if "_compat" not in path.parts]
    found = {path.relative_to(ROOT).as_posix(): list(private_names(path)) for path in paths}
    ours = STANDARD.union(*(defined for defined, _ in found.values()))
    assert {path: read - ours for path, (_, read) in found.items() if read - ours} == {}
