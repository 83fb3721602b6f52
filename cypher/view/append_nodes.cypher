// Write the next nodes of a large view. Needs the index lock.
MATCH (view:GmvView {id: $id})
USING INDEX SEEK view:GmvView(id)
SET view.written_nodes = view.written_nodes + size($nodes), view.used_at = datetime()
WITH view
UNWIND $nodes AS properties
CREATE (view)-[:GMV_HOLDS]->(node:GmvNode)
SET node = properties
