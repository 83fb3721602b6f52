import csv
import random
import re
import runpy
import sys
from itertools import count, islice
from pathlib import Path

import pytest
from rdkit import RDConfig

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def test_the_molecule_example_learns_and_ranks(run_example):
    lines = (Path(RDConfig.RDDataDir) / "NCI" / "first_5k.tpsa.csv").read_text().splitlines()
    rows = [line.split(",") for line in islice(lines, 1, 400)]
    Path("train.csv").write_text(
        "smiles,area\n" + "".join(f"{smiles},{float(area) / 50}\n" for smiles, area in rows)
    )
    Path("library.smi").write_text("CCCCCC\nOC(=O)C(O)C(O)C(N)=O\nc1ccccc1\n")
    output = run_example("solubility.py", "train.csv", "library.smi", "--label", "area", "--epochs", 8)
    error, baseline = map(float, re.search(r"RMSE (\S+), .* gives (\S+)", output).groups())
    assert error < 0.6 * baseline
    with open("best.csv") as file:
        assert next(csv.DictReader(file))["smiles"] == "OC(=O)C(O)C(O)C(N)=O"
    assert "Commonest" in Path("report.html").read_text("utf-8")


def write_adder(path, bits):
    gates, outputs, carry, literals = [], [], 2, count(4 * bits + 4, 2)

    def add_and_gate(a, b):
        gates.append((next(literals), a, b))
        return gates[-1][0]

    def add_half_adder(a, b):
        overflow = add_and_gate(a, b)
        return add_and_gate(overflow ^ 1, add_and_gate(a ^ 1, b ^ 1) ^ 1), overflow

    for bit in range(bits):
        partial, first = add_half_adder(4 * bit + 4, 4 * bit + 6)
        total, second = add_half_adder(partial, carry)
        outputs.append(total)
        carry = add_and_gate(first ^ 1, second ^ 1) ^ 1
    inputs = range(2, 4 * bits + 4, 2)
    header = f"aag {len(inputs) + len(gates)} {len(inputs)} 0 {bits} {len(gates)}"
    lines = [header, *inputs, *outputs, *("{} {} {}".format(*gate) for gate in gates)]
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def test_the_circuit_example_finds_the_xors_of_a_larger_adder(run_example):
    write_adder("small.aag", 8)
    write_adder("large.aag", 500)
    output = run_example("circuits.py", "--train", "small.aag", "--score", "large.aag", "--steps", 40)
    assert "Found 1000 of 1000 XORs\nFalse positives: 0" in output
    assert float(re.search(r"difference (\S+)", output)[1]) < 1e-3


def test_the_provenance_example_ranks_the_anomalous_process_first(run_example, neo4j_env, index_name):
    choose = random.Random(0).choice
    rows = [
        f"day{day},worker{worker},process,{relation},{kind}{choose('ab')},{kind}\n"
        for day in range(5)
        for worker in range(6)
        for relation, kind in [("load", "module"), ("create_file", "file")]
    ]
    rows += ["day4,intruder,process,inject,worker0,process\n", "day4,intruder,process,connect,far,socket\n"]
    Path("log.csv").write_text("graph,source,source_type,relation,target,target_type\n" + "".join(rows))
    routes, first, *_ = run_example("provenance.py", "log.csv", "--index", index_name).splitlines()
    assert "fallback" in routes and re.search(r"intruder +never seen at depth 1", first)
