// The properties of a view, if it is ready.
MATCH (view:GmvView {id: $id})
USING INDEX SEEK view:GmvView(id)
WHERE view.ready
RETURN view {.*, used_at: null} AS properties
