import re
from pathlib import Path

import pytest

from gmv_graphdb.command import COMMANDS
from gmv_graphdb.sharing.program_cache import ProgramCache
from scripts import generate_api

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "gmv_graphdb"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ARCHITECTURE = ROOT / "docs" / "architecture.md"
for_each_page = pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "examples" / "README.md"], ids=lambda page: page.relative_to(ROOT).as_posix()
)


def read_page(page):
    return page.read_text(encoding="utf-8")


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


def extract_prose(page):
    return re.sub(r"```.*?```", "", read_page(page), flags=re.DOTALL)


def run_examples(page):
    namespace = {"__name__": "example"}
    for example in extract_examples(page):
        exec(compile(example, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, neo4j_env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@for_each_page
def test_links_lead_to_files_and_headings(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", extract_prose(page)):
        target = page.parent / path if path else page
        if not target.exists():
            broken.append(path)
        elif anchor:
            titles = re.findall(r"^#+ (.*)", extract_prose(target), re.MULTILINE)
            if anchor not in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]:
                broken.append(f"{path}#{anchor}")
    assert broken == []


@for_each_page
def test_source_paths_and_modules_exist(page):
    text = read_page(page)
    # A path to a Python file or a directory is ours unless it has no directory, or is the user's own.
    paths = re.findall(r"(?<![\w./-])(?:gmv_graphdb|scripts|tests|docs|cypher|examples)/[\w/.-]*\w/?", text)
    paths += re.findall(r"`(\w+/[\w/]+\.py)`", text)
    if page == ARCHITECTURE:
        paths += re.findall(r"`([\w/]+(?:/|\.py))`", text)
    missing = [path for path in paths if not ((ROOT / path).exists() or (PACKAGE / path).exists())]
    for module in re.findall(r"-m (scripts(?:\.[a-z_]+)+)", text):
        path = ROOT.joinpath(*module.split("."))
        if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists()):
            missing.append(module)
    assert missing == []


def test_the_readme_lists_every_page_and_the_manual_every_command():
    readme, *manual = map(read_page, PAGES)
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    assert [name for name in COMMANDS if not any(f"gmv {name}" in text for text in manual)] == []


def test_the_architecture_page_lists_every_package():
    packages = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
    assert [name for name in packages if f"`{name}/`" not in read_page(ARCHITECTURE)] == []


def test_the_architecture_page_shows_the_trace_of_its_example(monkeypatch):
    programs = []
    monkeypatch.setattr(
        ProgramCache, "add_program", lambda _cache, _structure, program: programs.append(program)
    )
    run_examples(ARCHITECTURE)
    (program,) = programs
    expected = []
    for index, node in enumerate(program.nodes):
        key_expressions = program.schedule.keys.key_exprs.get(node, ())
        expected.append(
            [
                str(index),
                f"`{node.kind.name}`",
                "" if node.op == "leaf" else node.op,
                ", ".join(str(program.nodes.index(operand)) for operand in node.operands),
                "\N{MULTIPLICATION SIGN}".join(map(str, node.shape)),
                ", ".join(type(key).__name__.removesuffix("Key").lower() for key in key_expressions),
            ]
        )
    rows = re.findall(r"^\| (\d+ \|.*)", read_page(ARCHITECTURE), re.MULTILINE)
    assert [[cell.strip() for cell in row.split("|")[:6]] for row in rows] == expected
    assert list(program.schedule.stages) == program.nodes[-1:]


def test_the_api_reference_is_current():
    assert read_page(generate_api.API_PAGE) == generate_api.render_page(), (
        "run `python -m scripts.generate_api`"
    )
