"""Each way of writing to Neo4j, with its invariants after an interruption and after a repeat."""

import multiprocessing
import uuid

import torch
from torch_geometric.data import Data
from torch_geometric.nn import SAGEConv

FEATURE_COUNT = 4

VIEWS = """
MATCH (:GmvIndex {name: $name})-[:GMV_HAS]->(model:GmvModel)
MATCH (view:GmvView {model: model.id, ready: true})
RETURN [view.nodes, view.edges] AS expected,
       [COUNT { (view)-[:GMV_HOLDS]->() }, COUNT { (view)-[:GMV_HOLDS]->()-[:GMV_EDGE]->() }] AS actual
"""
DANGLING = """
MATCH (:GmvIndex {name: $name})-[:GMV_HAS]->(model:GmvModel)
MATCH (node:GmvNode) WHERE node.colours STARTS WITH model.id AND NOT (:GmvView)-[:GMV_HOLDS]->(node)
RETURN count(node) AS count
"""


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = SAGEConv(FEATURE_COUNT, 8), SAGEConv(8, 2)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


def make_random_graph(seed, nodes):
    generator = torch.Generator().manual_seed(seed)
    categories = torch.randint(FEATURE_COUNT, (nodes,), generator=generator)
    return Data(
        torch.eye(FEATURE_COUNT)[categories], torch.randint(nodes, (2, 2 * nodes), generator=generator)
    )


def start_process(function, *arguments):
    """Start `function` in a fork, which need not import PyG again."""

    def run():
        torch.set_num_threads(1)
        function(*arguments)

    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    return process


def wait_for_exit(process):
    process.join(120)
    process.kill()
    return process.exitcode


class Job:
    # The query that does the job's writing.
    query = ""

    def __init__(self, db):
        self.db, self.name = db, f"test_{uuid.uuid4().hex}"
        torch.manual_seed(0)
        self.model = Net().eval()
        # With the small transactions of these tests, the last graph takes several.
        self.graphs = [make_random_graph(seed, 12) for seed in range(6)] + [make_random_graph(6, 130)]
        self.open_index().predict(self.graphs)
        self.prepare()

    def prepare(self):
        pass

    def open_index(self):
        """Return a new `Index`, whose cache is empty."""
        return self.db.index(self.name, self.model)

    def run_eager(self, graphs):
        with torch.no_grad():
            return torch.cat([self.model(graph.x, graph.edge_index) for graph in graphs])

    def run_cypher(self, text, **parameters):
        database = self.db.connection.database
        return self.db.driver.execute_query(
            text, {"name": self.name, **parameters}, database_=database
        ).records

    def get_stored_fraction(self):
        """Check all outputs, and return the fraction of the rows that Neo4j answers."""
        expected = self.run_eager(self.graphs)
        answer = self.open_index().predict(self.graphs)
        torch.testing.assert_close(answer.output, expected)
        return (answer.route == "view_exact").mean()

    def count_complete_views(self):
        views = self.run_cypher(VIEWS)
        assert [view["actual"] for view in views] == [view["expected"] for view in views]
        assert self.run_cypher(DANGLING)[0]["count"] == 0
        return len(views)

    def check_interrupted(self):
        self.get_stored_fraction()
        self.count_complete_views()


class Add(Job):
    query = "view/append_nodes"

    def run(self):
        self.open_index().add(self.graphs)

    def check_done(self):
        assert (self.get_stored_fraction(), self.count_complete_views()) == (1, len(self.graphs))


class Remember(Job):
    query = "answer/remember"

    def run(self):
        self.open_index().predict(self.graphs, remember=True)

    def check_done(self):
        assert self.get_stored_fraction() == 1


class Trim(Job):
    query = "view/delete_nodes"

    def prepare(self):
        self.open_index().add(self.graphs)

    def run(self):
        self.open_index().trim(max_views=0)

    def check_done(self):
        assert (
            self.get_stored_fraction(),
            self.count_complete_views(),
            self.open_index().stats().answers,
        ) == (0, 0, 0)


class Write(Job):
    query = "live/set_property"

    def prepare(self):
        graph = self.graphs[-1]
        self.run_cypher(f"CREATE CONSTRAINT FOR (n:{self.name}) REQUIRE n.id IS UNIQUE")
        self.run_cypher(
            f"""
            UNWIND range(0, size($x) - 1) AS id CREATE (n:{self.name} {{id: id, x: $x[id]}})
            WITH collect(n) AS nodes UNWIND $edges AS edge
            WITH nodes[edge[0]] AS source, nodes[edge[1]] AS target CREATE (source)-[:LINKS]->(target)
            """,
            x=graph.x.tolist(),
            edges=graph.edge_index.t().tolist(),
        )
        self.live = self.db.graph([self.name], ["LINKS"], key="id", features=["x"])

    def run(self):
        self.open_index().write(self.live, "score")

    def check_interrupted(self):
        rows = self.run_cypher(f"MATCH (n:{self.name}) WHERE n.score IS NOT NULL RETURN n.id, n.score")
        expected = self.run_eager(self.graphs[-1:])[[node for node, _ in rows]]
        torch.testing.assert_close(torch.tensor([score for _, score in rows]).reshape(-1, 2), expected)
        return len(rows)

    def check_done(self):
        assert self.check_interrupted() == self.graphs[-1].num_nodes


class Commit(Job):
    query = "history/append"

    def prepare(self):
        self.before, self.after = self.graphs[-1], make_random_graph(7, 130)
        self.open_index().history("days").commit(self.before)

    def run(self):
        self.open_index().history("days").commit(self.after)

    def check_interrupted(self):
        history = self.open_index().history("days")
        versions = [entry.version for entry in history.versions()]
        for version in versions:
            expected = self.run_eager([self.before if version == 1 else self.after])
            torch.testing.assert_close(history.predict(list(range(130)), as_of=version).output, expected)
        return versions

    def check_done(self):
        assert self.check_interrupted()[:2] == [1, 2]


JOBS = (Add, Remember, Trim, Write, Commit)
