"""Contracts for import-linter that its own kinds cannot state."""

import ast
import graphlib
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output


class ForbiddenSubmodule(Contract):
    """The source modules neither import the forbidden one nor reach it as an attribute.

    import-linter itself sees an external package only as a whole.
    """

    source_modules = fields.ListField(subfield=fields.StringField())
    forbidden_module = fields.StringField()

    def check(self, graph, verbose):
        bases = [Path(*name.split(".")) for name in self.source_modules]
        paths = [p for base in bases for p in list(base.rglob("*.py")) or [base.with_suffix(".py")]]
        found = [
            f"{path}:{node.lineno}"
            for path in paths
            for node in ast.walk(ast.parse(path.read_bytes()))
            if any(f"{name}.".startswith(f"{self.forbidden_module}.") for name in _named_by(node))
        ]
        return ContractCheck(kept=not found, metadata={"found": sorted(set(found))})

    def render_broken_contract(self, check):
        for place in check.metadata["found"]:
            output.print_error(f"{place} uses {self.forbidden_module}.")


class NoCycles(Contract):
    """No module imports itself through others, even for its annotations or inside a function."""

    def check(self, graph, verbose):
        imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" is imported by ".join(check.metadata["cycle"]))


def _named_by(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
