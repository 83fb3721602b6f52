// Make a large view visible to readers, once it is complete. Needs the index lock.
MATCH (view:GmvView {id: $id})
USING INDEX SEEK view:GmvView(id)
SET view.ready = true, view.used_at = datetime(), view.answer = $answer
REMOVE view.attempt, view.written_nodes, view.written_edges
