import bz2
import gzip
import io
import lzma
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from click.testing import CliRunner
from rdkit import Chem
from torch_geometric.utils import from_rdmol, from_smiles

import gmv_graphdb as gmv
from gmv_graphdb.command import main

SMILES = ["CCO", "c1ccccc1", "C[C@H](N)C(=O)O"]
A, B, C = SMILES

VARIANTS = {
    "clean.csv": f"id,smiles\n1,{A}\n2,{B}\n3,{C}\n",
    "semicolons.csv": f"id;SMILES;mass\n1;{A};46,07\n2;{B};78,11\n3;{C};89,09\n",
    "tabs.csv": f"Smiles\tname\n{A}\ta, b\n{B}\tc, d\n{C}\te, f",
    "windows.CSV": f"\ufeffsmiles,id\r\n{A},1\r\n{B},2\r\n{C},3\r\n",
    "old_mac.csv": f"smiles,id\r{A},1\r{B},2\r{C},3\r",
    "title.csv": f"Our SMILES catalogue\nMade on 1.2.2024, by us\n\nid,smiles\n1,{A}\n2,{B}\n3,{C}\n",
    "padded_title.csv": f"Catalogue;;\n;;\nid;smiles;x\n1;{A};\n2;{B};\n3;{C};\n;;\n",
    "excel.csv": f"sep=;\nid;smiles\n1;{A}\n2;{B}\n3;{C}\n",
    "blank_rows.csv": f"\nid,smiles\n\n1,{A}\n , \n2,{B}\n,\n3,{C}\n\n\n",
    "spaces.csv": f' id , smiles \n1, {A} \n2, "{B}"\n3,{C}\xa0\n',
    "quoted.csv": f'"id","smiles"\n"a\nb","{A}"\n"c""d","{B}"\n"e,f","{C}"\n',
    "stray_quote.csv": f'name,smiles\n"open,{A}\n5" disc,{B}\nx,{C}\n',
    "trailing_commas.csv": f"id,smiles\n1,{A},\n2,{B},,\n3,{C},\n",
    "short_rows.csv": f"smiles,note\n{A}\n{B},x\n{C}\n",
    "one_column.csv": f"smiles\n{A}\n{B}\n{C} |&1:1,r|\n",
    "no_header.csv": f"S1001,{A}\nS1002,{B}\nS1003,{C}\n",
    "other_name.csv": f"List,,\nid,Structure,active\nC00123,{A},N\nC00124,{B},N\nC00125,{C},Y\n",
    "canonical.tsv": f"id\tCanonical SMILES\n1\t{A}\n2\t{B}\n3\t{C}\n",
    "unquoted_extension.csv": f"smiles,id\n{A},1\n{B},2\n{C} |&1:1,r|,3\n",
    "spaced_name.tsv": f"solvent\tSMILES of product\nCCO\t{A}\nClCCl\t{B}\nCCO\t{C}\n",
    "bindingdb.tsv": f"Id\tLigand SMILES\tKi (nM)\tChain\n1\t{A}\t5\tMK\tML\tP1\n2\t{B}\n3\t{C} |r|\t7\tM\n",
    "multiline_header.csv": f'"IC50\n(nM)",smiles\n1,{A}\n2,{B}\n3,{C}\n',
    "comments.csv": f"# smiles, as exported\nid,smiles\n1,{A}\n# next, please\n2,{B}\n#N/A,{C}\n",
    "hash_header.csv": f"#,smiles\n1,{A}\n2,{B}\n3,{C}\n",
    "title_mentions_smiles.csv": f"SMILES export,,\nNo,Structure,Conc\n1,{A},5\n2,{B},6\n3,{C},7\n",
    "pandas.csv": f",0\n0,{A}\n1,{B}\n2,{C}\n",
    "r_write_table.txt": f'"smiles" "y"\n"1" "{A}" 5\n"2" "{B}" 6\n"3" "{C}" 7\n',
    "other_name.txt": f"name\tStructure\nx\t{A}\ny\t{B}\nz\t{C}\n",
    "commas_in_names.smi": f"{A} 1,2-x\n{B} 2,3-y\n{C} 3,4-z\n",
    "comment_title.smi": f"# our smiles\n{A} x\n{B} y\n{C} z\n",
    "plain.smi": f"{A}\n{B}\n{C}\n",
    "names.smi": f"# ours\n{A} ethyl alcohol\n  {B}\n\n{C}   2-amino, 1-oic\n",
    "tab_names.smi": f"{A}\tethanol\t1\n{B} benzene\n{C}\talanine\t3\n",
    "comma_names.smi": f"{A},1\n{B},2\n{C},3\n",
    "header.smi": f"smiles zinc_id\n{A} ZINC1\n{B} ZINC2\n{C} ZINC3\n",
    "ids_first.smi": f"id smiles\nZ1 {A}\nZ2 {B}\nZ3 {C}\n",
    "list.txt": f"{A}\n{B}\n{C}",
    "vendor.cxsmiles": f"smiles\tidnumber\tType\n{A}\tZ1\tS\n{B}\tZ2\tM\n{C} |&1:1,r|\tZ3\tS\n",
    "bare.cxsmiles": f"{A} Z1\n{B} |c:0,2,4| Z2\n{C} |a:1,r| Z3\n",
}


def assert_graphs(graphs, expected):
    for graph, other in zip(graphs, expected, strict=True):
        assert all(torch.equal(graph[key], other[key]) for key in ("x", "edge_index", "edge_attr"))


def write_file(directory, name, text):
    (directory / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return directory / name


def make_sd_record(text, name="", **fields):
    molecule = Chem.MolFromSmiles(text)
    molecule.SetProp("_Name", name)
    data = "".join(f">  <{key}>  (1)\n{value}\n\n" for key, value in fields.items())
    return f"{Chem.MolToMolBlock(molecule)}{data}$$$$\n"


@pytest.mark.parametrize("name", VARIANTS)
def test_dialect_variants_give_equal_graphs(tmp_path, name):
    graphs = gmv.read(write_file(tmp_path, name, VARIANTS[name]), features="pyg")
    assert_graphs(graphs, map(from_smiles, SMILES))
    assert not graphs.errors


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_file_is_read_and_truncation_is_reported(tmp_path, suffix, module):
    compressed = module.compress(VARIANTS["clean.csv"].encode())
    assert [
        g.smiles for g in gmv.read(write_file(tmp_path, f"a.csv.{suffix}", compressed), features="pyg")
    ] == SMILES
    with pytest.raises(gmv.Error, match="truncated"):
        list(gmv.read(write_file(tmp_path, f"b.csv.{suffix}", compressed[:-12]), features="pyg"))


def test_parquet_keeps_its_types(tmp_path):
    pq.write_table(pa.table({"n": [7, 8], "SMILES": ["CCO", None]}), tmp_path / "a.parquet")
    valid, invalid = gmv.read(tmp_path / "a.parquet", features="pyg").records()
    assert valid.columns == {"n": 7, "SMILES": "CCO"} and valid.graph.num_nodes == 3
    assert invalid.error == "empty SMILES"


def test_invalid_record_is_skipped_with_warning(tmp_path):
    path = write_file(tmp_path, "a.csv", "name,smiles\na,CCO\nb,\nc,C1C\n1,2-d,ClCCCl\ne,CC\n")
    graphs = gmv.read(path, features="pyg")
    with pytest.warns(UserWarning, match="3 records"):
        assert [graph.smiles for graph in graphs] == ["CCO", "CC"]
    assert list(graphs.errors) == [1, 2, 3] and "line 5 has 3 cells" in graphs.errors[3]
    assert [record.columns["name"] for record in graphs.records()] == list("abc1e")


def test_names_after_the_smiles_are_a_column(tmp_path):
    records = gmv.read(write_file(tmp_path, "a.smi", VARIANTS["names.smi"]), features="pyg").records()
    assert [record.columns["name"] for record in records] == ["ethyl alcohol", "", "2-amino, 1-oic"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_sd_file_gives_rdkit_molecules_and_fields(tmp_path, line_end):
    text = (
        make_sd_record(A, "ethanol", id="007")
        + make_sd_record(B, note="two\nlines", name="own")
        + "broken\n$$$$\n\n"
    )
    path = write_file(tmp_path, "a.sdf", (text + make_sd_record(C, "alanine")).replace("\n", line_end))
    first, second, broken, last = gmv.read(path, features="pyg").records()
    expected = [from_rdmol(Chem.MolFromMolBlock(make_sd_record(smiles))) for smiles in SMILES]
    assert_graphs([first.graph, second.graph, last.graph], expected)
    assert (first.columns["name"], first.columns["id"], last.columns["record"]) == ("ethanol", "007", "4")
    assert (second.columns["note"], second.columns["name"]) == ("two\nlines", "own")
    assert "mol block" in broken.error


def test_custom_featuriser_gets_smiles_for_sd_record(tmp_path):
    (graph,) = gmv.read(write_file(tmp_path, "a.sdf", make_sd_record("OCC")), features=from_smiles)
    assert graph.smiles == "CCO"


def test_truncated_sd_file_names_record(tmp_path):
    path = write_file(tmp_path, "a.sdf", make_sd_record(A) + make_sd_record(B)[:150])
    with pytest.raises(gmv.Error, match=r"truncated.*record 2"):
        list(gmv.read(path, features="pyg"))


def test_several_files_are_read_in_order_and_transformed(tmp_path):
    paths = [write_file(tmp_path, name, VARIANTS[name]) for name in ("plain.smi", "clean.csv")]
    records = list(gmv.read(paths, features="pyg", transform="closed-walks:3").records())
    assert [record.columns["file"] for record in records] == [str(path) for path in paths for _ in SMILES]
    assert all(record.graph.x.size(1) > 9 for record in records)


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.smi", "CCO", {"features": None}, "--features pyg"),
        ("a.csv", "id,smiles\n1,CCO", {"features": None}, "--features pyg"),
        ("a.smi", "CCO", {"features": "pgy"}, "Unknown features"),
        ("a.smi", "CCO", {"colour": 1}, "no option 'colour'"),
        ("a.csv", "smiles,SMILES\nCCO,CCN", {}, "several columns"),
        ("a.csv", "smiles,smiles\nCCO,CCN", {}, "several columns"),
        ("a.csv", "reactant,product\nCCO,CC=O", {}, "reactant, product.*--smiles-column"),
        ("a.csv", "mol,solvent\nCO,CCO\nO,CCO", {}, "mol, solvent"),
        ("a.csv", "id,mass\n1,2", {}, "no column.*'id', 'mass'"),
        ("a.csv", "id,smiles\n1,CCO", {"smiles_column": "mol"}, "no column 'mol'"),
        ("a.csv", "Product SMILES,solvent\npending,CCO\nunknown,CCO\n", {}, "several columns"),
        ("a.csv", "Solvent SMILES,Compound\nO,CCCO\nCO,CCCN\n", {}, "several columns"),
        ("a.csv", "\n\n", {}, "empty"),
        ("a.csv", "name,smiles\na,C\né,CCO".encode("cp1252"), {}, "on line 3.*--encoding"),
        ("a.csv", "smiles\n" + "C" * 2_000_000, {}, "limit"),
        ("a.csv.gz", "smiles\nCCO", {}, "not what its suffix says"),
        ("a.parquet", "smiles\nCCO", {}, "not Parquet"),
        ("a.xlsx", "", {}, "not an Excel workbook"),
        ("a.xls", "", {}, "CSV"),
        ("a.zip", "smiles\nCCO", {}, "not what its suffix says"),
        ("a.dat", "CCO", {}, "--format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unreadable_file_error_names_cause(tmp_path, name, text, options, message):
    with pytest.raises(gmv.Error, match=message):
        list(gmv.read(write_file(tmp_path, name, text), **{"features": "pyg"} | options))


def test_assay_table_is_not_edge_list(tmp_path):
    (graph,) = gmv.read(
        write_file(tmp_path, "a.csv", "source,target,smiles\nChEMBL,EGFR,CCO"), features=from_smiles
    )
    assert graph.smiles == "CCO"


def test_options_resolve_ambiguity(tmp_path):
    path = write_file(tmp_path, "a.dat", "réactif\tproduct\nCCO\tCC=O".encode("utf-16"))
    (graph,) = gmv.read(path, features="pyg", format="smiles", encoding="utf-16", smiles_column="Product")
    assert graph.smiles == "CC=O"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "smiles\nCCO\nNO STRUCTURE\nCC\n", ["CCO", None, "CC"]),
        ("a.txt", "smiles\tid\nCCO\t1\nNO DATA\t2\n", ["CCO", None]),
        ("a.txt", "smiles\nCCO\nNO DATA\n", ["CCO", None]),
        ("a.csv", "id,smiles\n1,CCO\n#2,CCN\n3,CC\n", ["CCO", "CCN", "CC"]),
        ("a.csv", "N,1\nCCO,2\n", ["N", "CCO"]),
        ("a.csv", "c1cccc(,x\nCCO,y\nCCN,z\n", [None, "CCO", "CCN"]),
        ("a.csv", "ID7,unknown\nID8,CCO\nID9,CCN\n", [None, "CCO", "CCN"]),
        ("a.smi", "unknown x\nCCO y\nCCN z\n", [None, "CCO", "CCN"]),
        ("a.smi", "smiles\nCCO ethanol\n", ["CCO"]),
        ("a.smi", "NO DATA\nCCO\nNO hydroxylamine\n", [None, "CCO", "NO"]),
        ("a.txt", "smiles id\nCCO 1\nNO STRUCTURE 2\n", ["CCO", None]),
        ("a.txt", "smiles y\n1 CCO 5\n2 CCN 6\n", ["CCO", "CCN"]),
        ("a.txt", "id smiles\n1 CCO ethanol\n2 CCN ethylamine\n", [None, None]),
    ],
)
def test_every_row_gives_molecule_or_error(tmp_path, name, content, expected):
    records = gmv.read(write_file(tmp_path, name, content), features="pyg").records()
    assert [None if record.error else record.graph.smiles for record in records] == expected


def test_sd_file_without_last_delimiter_differs_from_truncated_file(tmp_path):
    content = make_sd_record(A, id="1", mass="46") + make_sd_record(B, "Name V2000", id="2", mass="78")
    complete = content.removesuffix("\n$$$$\n")
    assert len(list(gmv.read(write_file(tmp_path, "a.sdf", complete), features="pyg"))) == 2
    for end in ("7", ">  <mass>  (1)\n", "\n2\n"):
        truncated = complete[: complete.rindex(end) + len(end)]
        with pytest.raises(gmv.Error, match="truncated"):
            list(gmv.read(write_file(tmp_path, "a.sdf", truncated), features="pyg"))


def test_sd_field_keeps_undecodable_bytes_as_escapes(tmp_path):
    path = write_file(tmp_path, "a.sdf", make_sd_record(A, store="4 °C").encode("latin-1"))
    assert [record.columns["store"] for record in gmv.read(path, features="pyg").records()] == ["4 \\xb0C"]
    records = gmv.read(path, features="pyg", encoding="latin-1").records()
    assert [record.columns["store"] for record in records] == ["4 °C"]


def test_concatenated_mol_files_are_refused(tmp_path):
    path = write_file(tmp_path, "a.sdf", 2 * make_sd_record(A).removesuffix("$$$$\n") + "$$$$\n")
    with pytest.raises(gmv.Error, match="several mol blocks"):
        list(gmv.read(path, features="pyg"))


def test_excel_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("Hits")
    for row in [["Screen 4"], [], ["id", "SMILES"], ["007", A], [8, "NO DATA"], [], [9.5, B]]:
        sheet.append(row)
    workbook.save(tmp_path / "a.xlsx")
    graphs = gmv.read(tmp_path / "a.xlsx", features="pyg")
    rows = [(record.columns["id"], record.error is None) for record in graphs.records()]
    assert rows == [("007", True), ("8", False), ("9.5", True)]
    assert "sheet 'Hits', header on line 3; SMILES 'SMILES'" in graphs.describe()


def test_zip_archive_needs_one_data_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/a.sdf", make_sd_record(A))
        archive.writestr("README.txt", "text")
        archive.writestr("__MACOSX/export/._a.sdf", "metadata")
    assert [graph.num_nodes for graph in gmv.read(tmp_path / "a.zip", features="pyg")] == [3]
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("b.smi", B)
    with pytest.raises(gmv.Error, match="2 data files"):
        gmv.read(tmp_path / "a.zip", features="pyg")


@pytest.mark.parametrize(
    ("content", "features"),
    [(A, "pyg"), (f"id,smiles\n1,{A}\n", "pyg"), (make_sd_record(A), "pyg"), ("1 2\n2 3\n", None)],
)
def test_standard_input_can_be_read_twice(monkeypatch, content, features):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    graphs = gmv.read("-", features=features)
    assert [graph.num_nodes for _ in range(2) for graph in graphs] == [3, 3]


def test_command_describes_its_input_once():
    result = CliRunner().invoke(main, ["blind-spots", "-"], input=VARIANTS["semicolons.csv"])
    assert result.exit_code == 0, result.output
    assert [line for line in result.stderr.splitlines() if line.startswith("Read ")] == [
        "Read standard input as smiles; separator ';', header on line 1; SMILES 'SMILES'; features pyg; "
        "other columns 'id', 'mass'."
    ]
