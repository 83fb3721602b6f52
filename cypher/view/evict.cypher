// Hide views from readers, before they are deleted. Needs the index lock.
UNWIND $ids AS id
MATCH (view:GmvView {id: id})
USING INDEX SEEK view:GmvView(id)
SET view.ready = false, view.evicted = true
