// The ids of up to $limit of a generation's ready views, in one row.
MATCH (view:GmvView {model: $model, ready: true})
USING INDEX SEEK view:GmvView(model, ready)
WITH view LIMIT $limit
RETURN collect(view.id) AS ids
