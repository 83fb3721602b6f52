// A view's nodes at positions from $start to $stop, and their edges to its first $node_count nodes.
// Each row holds up to $page_size nodes or edges as columns, so that no record outgrows the heap.
MATCH (view:GmvView {id: $id})-[:GMV_HOLDS]->(node)
USING INDEX SEEK view:GmvView(id)
WHERE $start <= node.position < $stop
WITH collect(node) AS selected
UNWIND range(0, size(selected) - 1, $page_size) AS first_node
CALL (selected, first_node) {
  UNWIND selected[first_node..first_node + $page_size] AS node
  RETURN collect(properties(node)) AS nodes, [] AS sources, [] AS targets, [] AS edges
  UNION ALL
  UNWIND selected[first_node..first_node + $page_size] AS source
  MATCH (source)-[edge:GMV_EDGE]->(target)
  WHERE target.position < $node_count
  WITH collect(edge) AS outgoing
  UNWIND range(0, size(outgoing) - 1, $page_size) AS first_edge
  CALL (outgoing, first_edge) {
    UNWIND outgoing[first_edge..first_edge + $page_size] AS edge
    RETURN collect(startNode(edge).position) AS sources, collect(endNode(edge).position) AS targets,
           collect(properties(edge)) AS edges
  }
  RETURN [] AS nodes, sources, targets, edges
}
RETURN nodes, sources, targets, edges
