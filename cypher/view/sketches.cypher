// The colour sketch, idle seconds and use count of each view of $ids.
UNWIND $ids AS id
MATCH (view:GmvView {id: id})
USING INDEX SEEK view:GmvView(id)
WITH [id, view.sketch, (datetime().epochMillis - view.used_at.epochMillis) / 1000.0, view.uses] AS values
WHERE all(value IN values WHERE value IS NOT NULL)
RETURN collect(values) AS views
