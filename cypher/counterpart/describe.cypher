// The nodes whose `colours` have a prefix, with their origins.
MATCH (node:GmvNode)
USING INDEX SEEK node:GmvNode(colours)
WHERE node.colours STARTS WITH $prefix
MATCH (view)-[:GMV_HOLDS]->(node)
WHERE view.ready
RETURN view.id AS view, view.origin AS graph, node.origin AS node, node.type AS type, node.count AS count,
       node.colours AS colours, node.output AS output
LIMIT $limit
