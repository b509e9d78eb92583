"""Describe the public surface as JSON, and say where one description breaks an earlier one."""

import dataclasses
import functools
import importlib
import importlib.metadata
import inspect
import typing

import typer

import lightning_rtx as rtx
from tests.release import jobs

MODULES = ("", ".accelerate", ".fabric", ".pytorch_lightning", ".testing", ".transformers")
REGISTRIES = {
    "lightning.pytorch": "StrategyRegistry",
    "pytorch_lightning": "StrategyRegistry",
    "lightning.fabric": "STRATEGY_REGISTRY",
    "lightning_fabric": "STRATEGY_REGISTRY",
}
DOCUMENTED_ATTRIBUTES = {
    "RTXStrategy": ("config", "ring"),
    "RTXPrecision": ("scaler",),
    "ElasticityCallback": ("plan",),
    "RTXAccelerator": ("config", "plan", "ring", "scaler"),
}
SPECIAL_METHODS = ("__init__", "__enter__", "__exit__")
PLUMBING = ("error", "prefix")  # class variables of the config, which word its messages
REQUIRED = "required"


def signature(function):
    """The name, kind and default of each parameter."""
    return [
        [p.name, p.kind.name, REQUIRED if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _is_ours(owner):
    return owner.__module__.partition(".")[0] == "lightning_rtx"


def _is_own(cls, name):
    """Whether we define the member. An override counts only if it adds an optional argument."""
    owners = [base for base in cls.__mro__ if name in vars(base)]
    upstream = [vars(base)[name] for base in owners if not _is_ours(base)]
    if not (owners and _is_ours(owners[0])):
        return False
    if not upstream or name == "__init__":
        return True
    if not (inspect.isfunction(upstream[0]) and inspect.isfunction(getattr(cls, name))):
        return False
    theirs = inspect.signature(upstream[0]).parameters
    return any(p[0] not in theirs and p[2] != REQUIRED for p in signature(getattr(cls, name)))


def _members(cls, inherited):
    found = {}
    for name in dir(cls):
        is_public = (name[0] != "_" and name not in PLUMBING) or name in SPECIAL_METHODS
        if is_public and (inherited or _is_own(cls, name)):
            member = inspect.getattr_static(cls, name)
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            found[name] = {"signature": signature(getattr(cls, name))} if is_method else {}
            if isinstance(member, property) and member.fset:
                found[name] = {"writable": True}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return found | {each.name: {} for each in fields if each.name[0] != "_"}


def _result_members(cls):
    """Of a class that users get from us and never construct."""
    return {name: each for name, each in _members(cls, False).items() if name != "__init__"}


def _describe(name, value, inherited):
    if not inspect.isclass(value):
        return {"signature": signature(value)}
    found = {"members": _members(value, inherited)}
    if issubclass(value, Exception):
        public = [b for b in value.__mro__[1:-2] if not _is_ours(b) or b.__name__ in rtx.__all__]
        found["bases"] = {base.__name__: {} for base in public}
    if name in DOCUMENTED_ATTRIBUTES:
        with jobs.fresh_accelerate():
            instance = value(cpu=True) if name == "RTXAccelerator" else value()
            present = [each for each in DOCUMENTED_ATTRIBUTES[name] if hasattr(instance, each)]
        found["attributes"] = {each: {} for each in present}
    return found


def _modules(inherited):
    found = {}
    for suffix in MODULES:
        module = importlib.import_module(f"lightning_rtx{suffix}")
        describe = functools.partial(_describe, inherited=inherited)
        found[module.__name__] = {n: describe(n, getattr(module, n)) for n in module.__all__}
    return found


def _strategies(package, registry):
    entries = getattr(importlib.import_module(f"{package}.strategies"), registry)
    return {n: entry["init_params"] for n, entry in entries.items() if _is_ours(entry["strategy"])}


def _commands():
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="lightning-rtx")
    return {
        name: {
            flag: {"required": each.required, "default": repr(each.default)}
            for each in command.params
            for flag in each.opts + each.secondary_opts
        }
        for name, command in typer.main.get_command(script.load()).commands.items()
    }


def _metrics(scratch):
    run = jobs.EXACT_JOBS["trainer_fp16"].run(scratch, scratch, resumes=False)
    return {name: {} for name in run.metrics}


def describe(scratch, *, inherited=False):
    """All ranks call this. With `inherited`, classes list the frameworks' members too."""
    with rtx.Ring() as ring:
        stats = type(ring.stats)
    report = typing.get_type_hints(rtx.testing.compare_losses)["return"]
    return {
        "modules": _modules(inherited),
        "results": {"Ring.stats": _result_members(stats), "report": _result_members(report)},
        "config": {name: dict(section) for name, section in rtx.RTXConfig()},
        "strategies": {name: _strategies(name, kept) for name, kept in REGISTRIES.items()},
        "metrics": _metrics(scratch),
        "commands": _commands(),
    }


def breaks(old, new, path=""):
    """Yield each thing in `old` that `new` lacks or has changed. Additions pass."""
    if path.endswith("/signature"):
        if not _takes_every_call(old, new):
            yield f"{path} was {old}, and is {new}"
    elif isinstance(old, dict) and isinstance(new, dict):
        for name in old:
            if name in new:
                yield from breaks(old[name], new[name], f"{path}/{name}")
            else:
                yield f"{path}/{name} is gone"
    elif old != new:
        yield f"{path} was {old!r}, and is {new!r}"


def _takes_every_call(old, new):
    now = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    for index, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            places = [place for place, new_kind, _ in now.values() if new_kind == kind]
            if not places or (kind == "VAR_POSITIONAL" and places != [index]):
                return False
            continue
        if name not in now or default not in (REQUIRED, now[name][2]):
            return False
        if now[name][1] not in (kind, "POSITIONAL_OR_KEYWORD"):
            return False
        if kind != "KEYWORD_ONLY" and now[name][0] != index:
            return False
    known = {name for name, _, _ in old}
    return all(n in known or k.startswith("VAR_") or d != REQUIRED for n, k, d in new)
