"""The tables of docs/configuration.md. As a program, it rewrites them."""

import json

import lightning_rtx as rtx
from tests.package.scripts import ROOT

PAGE, MARK = ROOT / "docs/configuration.md", "<!-- `make docs` writes what follows. -->\n"


def page():
    lines = []
    for name, section in rtx.RTXConfig():
        lines += ["", f"## {name}", "", type(section).__doc__, ""]
        lines += ["| Field | Default | Meaning |", "| --- | --- | --- |"]
        for key, field in type(section).model_fields.items():
            default = json.dumps(getattr(section, key))
            lines.append(f"| `{key}` | `{default}` | {field.description} |")
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
