// The keys of the answers that each of these views holds.
// A view of more than $max_collected nodes has a row for each key, so that no record outgrows the heap.
UNWIND $ids AS id
MATCH (view:GmvView {id: id})
USING INDEX SEEK view:GmvView(id)
WHERE view.ready
CALL (view) {
  RETURN [key IN [view.answer] WHERE key IS NOT NULL] + CASE WHEN view.nodes <= $max_collected THEN COLLECT {
    MATCH (view)-[:GMV_HOLDS]->(node)
    WHERE node.answer IS NOT NULL AND node.repeat IS NULL
    RETURN node.answer
  } ELSE [] END AS keys
  UNION ALL
  MATCH (view)-[:GMV_HOLDS]->(node)
  WHERE view.nodes > $max_collected AND node.answer IS NOT NULL AND node.repeat IS NULL
  RETURN [node.answer] AS keys
}
RETURN id, keys
