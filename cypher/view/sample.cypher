// Up to $limit of a generation's views, ready or not.
MATCH (view:GmvView {model: $model})
USING INDEX SEEK view:GmvView(model, ready)
WHERE view.ready IS NOT NULL
RETURN view.id AS id, view.nodes AS nodes, view.edges AS edges
LIMIT $limit
