// Delete an index, unless a writer has just given it a generation. Needs the index lock.
MATCH (index:GmvIndex {name: $name})
WHERE NOT EXISTS { (index)-[:GMV_HAS]->() }
DELETE index
