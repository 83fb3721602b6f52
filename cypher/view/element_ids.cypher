// The element ids of a large view's nodes, for writing its edges. Valid while its `attempt` is unchanged.
MATCH (view:GmvView {id: $id})-[:GMV_HOLDS]->(node)
USING INDEX SEEK view:GmvView(id)
RETURN node.position AS position, elementId(node) AS element_id
