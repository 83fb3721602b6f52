// Write small views in one transaction. Needs the index lock.
UNWIND $views AS new
CREATE (view:GmvView {model: $model, ready: true, used_at: datetime(), uses: 0})
SET view += new.properties
WITH view, new
CALL (view, new) {
  UNWIND new.nodes AS properties
  CREATE (view)-[:GMV_HOLDS]->(node:GmvNode)
  SET node = properties
  RETURN collect(node) AS nodes
}
UNWIND range(0, size(new.edges) - 1) AS position
WITH nodes[new.sources[position]] AS source, nodes[new.targets[position]] AS target,
     new.edges[position] AS properties
CREATE (source)-[edge:GMV_EDGE]->(target)
SET edge = properties
