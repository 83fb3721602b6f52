// Write the next edges of a large view. Needs the index lock.
MATCH (view:GmvView {id: $id})
USING INDEX SEEK view:GmvView(id)
SET view.written_edges = view.written_edges + size($edges), view.used_at = datetime()
WITH view
UNWIND range(0, size($edges) - 1) AS position
MATCH (source) WHERE elementId(source) = $sources[position]
MATCH (target) WHERE elementId(target) = $targets[position]
CREATE (source)-[edge:GMV_EDGE]->(target)
SET edge = $edges[position]
