"""Generate `docs/api.md` from the docstrings: `python -m scripts.generate_api`.

The page covers the exports of `PUBLIC_MODULES`, and the classes that their return annotations lead to. A
method or attribute is public if another page of the manual shows it.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
API_PAGE = ROOT / "docs" / "api.md"
PUBLIC_MODULES = {
    "gmv_graphdb": "gmv.",
    "gmv_graphdb.transforms": "",
    "gmv_graphdb.models": "",
    "gmv_graphdb.models.range_minimum": "",
}
# `Database` passes its connection and the caller's arguments to these constructors.
FACTORY_METHODS = {"Index": "db.index", "LiveGraph": "db.graph"}
MAX_LINE_LENGTH = 100
INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by `python -m scripts.generate_api`. -->

The public names, with `import gmv_graphdb as gmv`. Anything else in the package is internal and may change.
"""

type Definition = ast.FunctionDef | ast.ClassDef


class Member(NamedTuple):
    """An attribute of a class in `module`, or a `method`. `annotation` is the type of its value or result."""

    name: str
    module: str
    annotation: ast.expr | None = None
    description: str = ""
    method: ast.FunctionDef | None = None


@cache
def parse_definitions() -> dict[tuple[str, str], Definition]:
    """Return the package's top-level functions and classes, by module and name."""
    definitions = {}
    for path in sorted((ROOT / "gmv_graphdb").rglob("*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                node.module = module
                definitions[module, node.name] = node
    return definitions


@cache
def find_documented_names() -> set[str]:
    """Return the identifiers that the manual shows as attributes or in inline code."""
    pages = [path for path in (ROOT / "docs").glob("*.md") if path.stem not in ("api", "architecture")]
    text = "\n".join(path.read_text(encoding="utf-8") for path in pages)
    inline_code = " ".join(re.findall(r"`([^`\n]+)`", text))
    return {*re.findall(r"(?<=[\w)\]]\.)[a-z]\w*", text), *re.findall(r"\b[a-z]\w*", inline_code)}


def find_classes(annotation: ast.expr | None, module: str) -> Iterator[ast.ClassDef]:
    """Yield the package's classes that `annotation`, which is written in `module`, names."""
    namespace = vars(import_module(module))
    for name in re.findall(r"\b[A-Z]\w+", ast.unparse(annotation) if annotation else ""):
        matches = [node for node in parse_definitions().values() if node.name == name]
        if name in namespace:  # otherwise it is imported for type checking only, or through its module
            matches = [node for node in matches if node.module == getattr(namespace[name], "__module__", "")]
        if len(matches) == 1 and isinstance(matches[0], ast.ClassDef):
            yield matches[0]


def iterate_members(definition: ast.ClassDef) -> Iterator[Member]:
    """Yield the attributes of `definition`, and its instance methods that have a docstring."""
    module = definition.module
    for node in definition.body:
        if isinstance(node, ast.AnnAssign):
            yield Member(ast.unparse(node.target), module, node.annotation)
        elif isinstance(node, ast.FunctionDef):
            decorators = " ".join(map(ast.unparse, node.decorator_list))
            if node.name == "__init__":
                for target in ast.walk(node):
                    if isinstance(target, ast.Attribute) and isinstance(target.ctx, ast.Store):
                        yield Member(target.attr, module)
            elif "property" in decorators:
                yield Member(node.name, module, node.returns, " ".join(format_docstring(node).split()))
            elif ast.get_docstring(node) and "classmethod" not in decorators:
                yield Member(node.name, module, node.returns, format_docstring(node), node)


def list_members(definition: ast.ClassDef) -> list[Member]:
    """Return the public members of `definition`, with those that it inherits within the package."""
    base_names = [base for base in definition.bases if isinstance(base, ast.Name)]
    bases = [base for name in base_names for base in find_classes(name, definition.module)]
    members = [*(member for base in bases for member in list_members(base)), *iterate_members(definition)]
    return list(
        {member.name: member for member in members if member.name in find_documented_names()}.values()
    )


def format_annotation(annotation: ast.expr | None) -> str:
    return re.sub(r"^'|'$|\b[a-z_]+\.(?=[A-Z])", "", ast.unparse(annotation)) if annotation else ""


def format_signature(name: str, function: ast.FunctionDef) -> str:
    """Return a code block with the signature of `function` under `name`, a parameter a line if it is long."""
    parameters = [""]
    for part in ast.unparse(function.args).split(", "):
        is_open = sum(map(parameters[-1].count, "[(")) > sum(map(parameters[-1].count, "])"))
        parameters.append(f"{parameters.pop()}, {part}" if is_open else part)
    parameters = [
        part.replace("=", " = ", 1) for part in parameters if not re.match(r"$|self$|connection:", part)
    ]
    text = ", ".join(parameters)
    result = "" if function.name == "__init__" else f" -> {format_annotation(function.returns)}"
    if len(name + text + result) > MAX_LINE_LENGTH:
        text = "\n" + "".join(f"    {parameter},\n" for parameter in parameters)
    return f"```py\n{name}({text}){result}\n```\n"


def format_docstring(node: Definition) -> str:
    """Return the docstring of `node` in Markdown, with each Google-style section as a list."""
    lines = []
    is_in_section = False
    for line in (ast.get_docstring(node) or "").splitlines():
        if re.fullmatch(r"(Args|Attributes|Returns|Raises|Yields):", line):
            is_in_section = True
            line += "\n"
        elif is_in_section and line.startswith(" "):
            line = re.sub(r"^    (\S+(?:, \S+)*): ", r"- `\1`: ", line)
            line = re.sub(r"^    (?=\S)", "", line).replace("        ", "  ")
        elif line:
            is_in_section = False
        lines.append(line)
    text = re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", "\n".join(lines), flags=re.MULTILINE)
    return f"{text}\n" if text else ""


def render_definition(title: str, definition: Definition, constructor_name: str | None) -> Iterator[str]:
    """Yield the Markdown blocks for `definition`. A class's constructor is shown as `constructor_name`."""
    yield f"### `{title}`\n"
    if isinstance(definition, ast.FunctionDef):
        yield format_signature(title, definition)
        yield format_docstring(definition)
        return
    for node in definition.body:
        if constructor_name and isinstance(node, ast.FunctionDef) and node.name == "__init__":
            yield format_signature(constructor_name, node)
            yield format_docstring(node)
    yield format_docstring(definition)
    members = list_members(definition)
    attributes = [member for member in members if not member.method]
    if undescribed := [format_attribute(member) for member in attributes if not member.description]:
        yield f"Attributes: {', '.join(undescribed)}.\n"
    yield "".join(
        f"- {format_attribute(member)}: {member.description}\n" for member in attributes if member.description
    )
    for member in members:
        if member.method:
            yield format_signature(f"{definition.name}.{member.name}", member.method)
            yield member.description


def format_attribute(member: Member) -> str:
    annotation = format_annotation(member.annotation)
    return f"`{member.name}`" if annotation in ("", "Any") else f"`{member.name}: {annotation}`"


def find_result_classes(exported: list[Definition]) -> list[Definition]:
    """Return the classes with public members that the results of `exported` lead to."""
    reached = list(exported)
    for definition in reached:  # grows as classes are found
        if isinstance(definition, ast.FunctionDef):
            annotations = [(definition.returns, definition.module)]
        else:
            annotations = [(member.annotation, member.module) for member in list_members(definition)]
            annotations += [
                (base, definition.module) for base in definition.bases if isinstance(base, ast.Subscript)
            ]
        for annotation, module in annotations:
            for found in find_classes(annotation, module):
                if found not in reached and (found.bases or list_members(found)):
                    reached.append(found)
    return reached[len(exported) :]


def render_page() -> str:
    blocks = [INTRODUCTION]
    exported = []
    for module_name, prefix in PUBLIC_MODULES.items():
        module = import_module(module_name)
        blocks.append(f"## `{module_name}`\n")
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            definition = parse_definitions()[getattr(module, name).__module__, name]
            exported.append(definition)
            blocks += render_definition(
                prefix + name, definition, None if name == "Database" else prefix + name
            )
    blocks.append("## Returned objects\n\nThe functions and methods above create these.\n")
    for definition in find_result_classes(exported):
        blocks += render_definition(definition.name, definition, FACTORY_METHODS.get(definition.name))
    return "\n".join(filter(None, blocks))


if __name__ == "__main__":
    API_PAGE.write_text(render_page(), encoding="utf-8")
