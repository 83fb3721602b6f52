"""Join a table of edges, and optionally a table of nodes, into graphs."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gmv_graphdb.errors import InvalidInput
from gmv_graphdb.files import limits
from gmv_graphdb.files.graphs.arrays import IndexArray, deduplicate_rows, encode_values
from gmv_graphdb.files.graphs.edge_table import EdgeTable, read_edge_table
from gmv_graphdb.files.graphs.features import (
    MISSING_VALUES,
    TypeCodes,
    concatenate_text,
    encode_types,
    to_text,
)
from gmv_graphdb.files.graphs.node_ids import FOOTER_LABEL, NodeIds
from gmv_graphdb.files.graphs.node_table import NodeTable, read_node_tables
from gmv_graphdb.files.graphs.typed import TypedGraphs
from gmv_graphdb.files.records import ReadOptions, Record
from gmv_graphdb.files.tables import format_names

_MAX_FOOTER_ROWS = 3


def read(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Yield the graphs of `path` in order of appearance, then an error for each row that is not an edge."""
    with limits.translate_errors(path, "an edge table", pa.ArrowException):
        edges = read_edge_table(path, options)
        nodes = None
        if options.node_table or edges.has_node_rows:
            nodes = read_node_tables(options.node_table_paths or [path], edges, options)
        builder = _GraphBuilder(edges, nodes, options)
        rejected_rows = builder.remove_invalid_edges()
        builder.remove_summary_nodes()
        yield from builder.build_graphs().build_records(options)
        yield from rejected_rows


class _GraphBuilder:
    """Identifies nodes. A node is a graph, an id and, where one id has several types, a type.

    An occurrence is a cell that names a node. Their order is: the node table's rows, then each edge's source
    and target.
    """

    def __init__(self, edges: EdgeTable, nodes: NodeTable | None, options: ReadOptions) -> None:
        self.edges = edges
        self.nodes = nodes
        self.options = options
        self.details = list(edges.details)
        columns = [edges.rows.cells[name] for name in edges.endpoint_columns]
        self.ids = NodeIds(columns + ([nodes.rows.cells.column(0)] if nodes else []))
        self.endpoints = self.ids.codes[:2]
        self.listed_ids = self.ids.codes[2] if nodes else np.empty(0, np.int64)

    def remove_invalid_edges(self) -> list[Record]:
        """Remove the rows that are malformed or lack an endpoint, and return an error record for each."""
        edges = self.edges
        rows = edges.rows
        errors = self._find_missing_endpoints()
        errors |= {row: re.sub(r"^line \d+", "it", error) for row, error in rows.errors.items()}
        row_count = len(rows.cells)
        if self.ids.values is not None and row_count:
            sources, targets = self.endpoints
            source_code, target_code = map(self.ids.find_code, edges.endpoint_columns)
            repeats = np.flatnonzero((sources == source_code) & (targets == target_code))
            errors |= dict.fromkeys(repeats.tolist(), "it repeats the header")
            if (
                FOOTER_LABEL.fullmatch(self.ids.get_id(sources[-1]))
                and self.ids.find_integers(sources[:-1]).all()
            ):
                errors[row_count - 1] = "it is a summary row"
        if not errors:
            return []
        if len(errors) == row_count or len(errors) > max(10, row_count // 2):
            example = f"Line {rows.line_numbers[min(errors)]}: {errors[min(errors)]}."
            raise InvalidInput(f"{row_count - len(errors):,} of its {row_count:,} rows are edges. {example}")
        graphs = {edges.graph_column: to_text(rows.cells[edges.graph_column])} if edges.graph_column else {}
        records = [
            Record(
                columns={name: cells[row].as_py() for name, cells in graphs.items()},
                error=f"Line {rows.line_numbers[row]} is not an edge: {errors[row]}.",
            )
            for row in sorted(errors)
        ]
        is_valid = ~np.isin(np.arange(row_count), list(errors))
        self.edges = replace(edges, rows=rows.filter_rows(is_valid))
        self.endpoints = [codes[is_valid] for codes in self.endpoints]
        return records

    def _find_missing_endpoints(self) -> dict[int, str]:
        """Return the rows whose source or target is empty, or is a word such as `NA` that names no node."""
        is_missing = self.ids.find_missing_values()
        if not is_missing.any():
            return {}
        is_missing[self.listed_ids] = False
        errors = {}
        edges = self.edges
        sides = zip(edges.endpoint_columns, edges.endpoint_type_columns, self.endpoints, strict=True)
        for name, type_column, codes in sides:
            rows = np.flatnonzero(is_missing[codes])
            types = to_text(edges.rows.cells[type_column].take(rows)) if type_column else None
            for index, row in enumerate(rows.tolist()):
                if not (node_id := self.ids.get_id(codes[row])):
                    errors[row] = f"it has no {name}"
                elif types is None or types[index].as_py() in ("", node_id):
                    errors[row] = f"its {name} is missing ({node_id!r}); list such an id in --node-table"
        return errors

    def remove_summary_nodes(self) -> None:
        """Remove the node table's rows that no edge names and that are not nodes, such as `Total`."""
        if self.nodes is None:
            return
        rows = self.nodes.rows
        ids = self.ids
        count = len(self.listed_ids)
        key = rows.cells.column_names[0]
        has_integer_ids = all(ids.find_integers(codes).all() for codes in self.endpoints)
        is_text = ~ids.find_integers(self.listed_ids) & has_integer_ids
        is_candidate = is_text | (self.listed_ids == ids.find_code(key))
        is_candidate[max(1, count - _MAX_FOOTER_ROWS) :] = True
        is_used = np.zeros(max(codes.max(initial=0) for codes in ids.codes) + 1, bool)
        for codes in self.endpoints:
            is_used[codes] = True
        is_kept = np.ones(count, bool)
        for row in np.flatnonzero(is_candidate & ~is_used[self.listed_ids])[::-1].tolist():
            node_id = ids.get_id(self.listed_ids[row])
            is_footer = row >= max(1, count - _MAX_FOOTER_ROWS) and not is_kept[row + 1 :].any()
            is_label = FOOTER_LABEL.fullmatch(node_id)
            if is_text[row] and not re.match(r"-?\d", node_id):
                is_summary = is_footer or is_label or node_id.lower() in (*MISSING_VALUES, "-")
            else:
                is_summary = is_footer and (is_label or self.nodes.is_total_row(row))
            is_kept[row] = not is_summary and node_id != key
        if not is_kept.all():
            lines = ", ".join(map(str, rows.line_numbers[~is_kept][:10]))
            skipped = format_names([ids.get_id(code) for code in self.listed_ids[~is_kept]])
            self.details.append(f"skipped {skipped} on line {lines} of the node table")
            self.nodes = replace(self.nodes, rows=rows.filter_rows(is_kept))
            self.listed_ids = self.listed_ids[is_kept]

    def build_graphs(self) -> TypedGraphs:
        """Number the nodes in order of first occurrence, and return the graphs."""
        edges = self.edges
        nodes = self.nodes
        listed_count = len(self.listed_ids)
        ids = _order_occurrences(self.listed_ids, *self.endpoints)
        batch, graph_columns = self._encode_graphs(len(ids))
        # A node table without a graph column describes the nodes of every graph.
        is_shared = bool(edges.graph_column and nodes and not nodes.graph_column)
        keys = [batch, ids] if edges.graph_column and not is_shared else [ids]
        errors: dict[int, str] = {}
        types = self._encode_node_types()
        if types:
            types, ambiguous = _fill_types(keys, types)
            for index in ambiguous.tolist():
                message = f"The id {self.ids.get_id(ids[index])!r} has several types. Give each row its type."
                errors.setdefault(int(batch[index]), message)
            keys.append(types[0])
        entities, first_indices = deduplicate_rows(*keys)
        if nodes and len(repeats := np.flatnonzero(entities[:listed_count] != np.arange(listed_count))):
            lines = nodes.rows.line_numbers[[entities[repeats[0]], repeats[0]]]
            node_id = self.ids.get_id(ids[repeats[0]])
            raise InvalidInput(
                f"{nodes.source} lists node {node_id!r} twice, on lines {lines[0]} and {lines[1]}."
            )
        endpoints = entities[listed_count:]
        if is_shared:
            endpoints, first_indices = deduplicate_rows(batch[listed_count:], endpoints)
            first_indices += listed_count

        features: list[str] = []
        if nodes is None:
            cells = pa.table({"node": self.ids.decode_ids(ids[first_indices])})
        else:
            rows = entities[first_indices]
            for index in first_indices[rows >= listed_count].tolist():
                if (graph := int(batch[index])) not in errors:
                    type_name = types[1][types[0][index]].as_py() if types else ""
                    node = f"{self.ids.get_id(ids[index])!r}{f' of type {type_name!r}' if type_name else ''}"
                    line = edges.rows.line_numbers[(index - listed_count) // 2]
                    errors[graph] = f"Node {node} is not in {nodes.source}, but line {line} names it."
            cells = nodes.rows.cells.drop_columns([nodes.graph_column] if nodes.graph_column else [])
            if is_shared or len(rows) > listed_count:
                cells = cells.take(rows.clip(max=listed_count - 1))
            features = nodes.select_features(self.options)
            self.details.append(nodes.describe_columns(features))
        node_types = (types[0][first_indices], types[1]) if types else None
        if node_types and not (nodes and nodes.type_column) and not self.options.hetero:
            cells = cells.append_column("node_type", node_types[1].take(node_types[0]))
        edge_cells = edges.rows.cells
        relation = edges.type_column
        is_undirected = edges.is_undirected
        if isinstance(is_undirected, str):
            is_undirected = pc.equal(pc.utf8_lower(to_text(edge_cells[is_undirected])), "undirected")
        return TypedGraphs(
            graph_columns,
            batch[first_indices],
            cells,
            node_cells=cells,
            node_types=node_types,
            default_node_columns=features,
            edge_index=np.ascontiguousarray(endpoints.reshape(-1, 2).T),
            edge_cells=edge_cells,
            edge_types=encode_types(edge_cells[relation], self.options.edge_types) if relation else None,
            weight_column=edges.weight_column,
            is_undirected=np.asarray(is_undirected),
            errors=errors,
            details=self.details,
        )

    def _encode_graphs(self, occurrence_count: int) -> tuple[IndexArray, list[dict[str, str]]]:
        """Return each occurrence's graph, and the user's cell for each graph."""
        name = self.edges.graph_column
        if name is None:
            return np.zeros(occurrence_count, np.int64), [{}]
        columns = [self.edges.rows.cells[name]]
        if self.nodes and self.nodes.graph_column:
            columns.append(self.nodes.rows.cells[self.nodes.graph_column])
        codes, values = encode_values(concatenate_text([to_text(column) for column in columns]))
        edge_codes, node_codes = np.split(codes, [len(columns[0])])
        batch = _order_occurrences(np.resize(node_codes, len(self.listed_ids)), edge_codes, edge_codes)
        return batch, [{name: value} for value in values.to_pylist()]

    def _encode_node_types(self) -> TypeCodes | None:
        """Return the type that each occurrence states, which may be empty. None if no column has types."""
        edge_cells = self.edges.rows.cells
        columns = [self.nodes.get_types(self.options) if self.nodes else None]
        columns += [edge_cells[name] if name else None for name in self.edges.endpoint_type_columns]
        node_spaces = self.nodes.id_spaces if self.nodes else [""]
        # Several node tables have their id spaces as types already.
        constants = [node_spaces[0] if len(node_spaces) == 1 else "", *self.edges.id_spaces]
        if len({*node_spaces, *constants} - {""}) > 1:
            columns = [None if space else column for space, column in zip(constants, columns, strict=True)]
        elif all(column is None for column in columns):
            return None
        else:
            constants = ["", "", ""]
        pairs = zip(constants, columns, strict=True)
        parts = [pa.array([constant]) if cells is None else cells for constant, cells in pairs]
        codes, names = encode_types(concatenate_text(parts), self.options.node_types)
        part_codes = np.split(codes, np.cumsum([len(part) for part in parts[:-1]]))
        lengths = (len(self.listed_ids), len(edge_cells), len(edge_cells))
        return _order_occurrences(*map(np.broadcast_to, part_codes, lengths)), names


def _order_occurrences(listed: IndexArray, sources: IndexArray, targets: IndexArray) -> IndexArray:
    """Return `listed`, then `sources` and `targets` interleaved."""
    result = np.empty(len(listed) + 2 * len(sources), np.int64)
    result[: len(listed)] = listed
    result[len(listed) :: 2] = sources
    result[len(listed) + 1 :: 2] = targets
    return result


def _fill_types(keys: list[IndexArray], types: TypeCodes) -> tuple[TypeCodes, IndexArray]:
    """Give each untyped occurrence the only type of its `keys`. Also return those with several candidates."""
    codes, names = types
    is_untyped = codes == names.index("").as_py()
    if not is_untyped.any():
        return types, np.empty(0, np.int64)
    entities = keys[0] if len(keys) == 1 else deduplicate_rows(*keys)[0]
    typed = np.flatnonzero(~is_untyped)
    entity_types = np.full(entities.max() + 1, names.index("").as_py())
    entity_types[entities[typed]] = codes[typed]
    is_ambiguous = np.zeros(len(entity_types), bool)
    is_ambiguous[entities[typed[entity_types[entities[typed]] != codes[typed]]]] = True
    filled = np.where(is_untyped, entity_types[entities], codes)
    return (filled, names), np.flatnonzero(is_untyped & is_ambiguous[entities])
