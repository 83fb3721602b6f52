// Delete up to $limit nodes of evicted views, and return the answers that they held. Needs the index lock.
// A hub may have more edges than one transaction can delete, so nodes are deleted only after their edges.
CALL () {
  UNWIND $ids AS id
  MATCH (view:GmvView {id: id})-[:GMV_HOLDS]->(node)
  USING INDEX SEEK view:GmvView(id)
  WHERE view.evicted
  WITH node LIMIT $limit
  RETURN collect(node) AS nodes
}
CALL (nodes) {
  UNWIND nodes AS node
  MATCH (node)-[edge:GMV_EDGE]-()
  WITH DISTINCT edge LIMIT $limit
  DELETE edge
  RETURN count(*) AS edges
}
WITH CASE WHEN edges < $limit THEN nodes ELSE [] END AS edgeless
WITH edgeless, [node IN edgeless WHERE node.answer IS NOT NULL AND node.repeat IS NULL | node.answer] AS keys
FOREACH (node IN edgeless | DETACH DELETE node)
RETURN keys
