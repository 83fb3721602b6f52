// Delete the evicted views that have no nodes left. Return their answers, and the other views. Needs the index lock.
UNWIND $ids AS id
MATCH (view:GmvView {id: id})
USING INDEX SEEK view:GmvView(id)
WHERE view.evicted
WITH view, id, view.answer AS key, NOT EXISTS { (view)-[:GMV_HOLDS]->() } AS empty
FOREACH (_ IN CASE WHEN empty THEN [1] ELSE [] END | DETACH DELETE view)
RETURN collect(CASE WHEN empty THEN key END) AS keys, collect(CASE WHEN NOT empty THEN id END) AS remaining
