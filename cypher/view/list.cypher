// A generation's ready views, or its unfinished ones, with the seconds since each was used or written to.
MATCH (view:GmvView {model: $model, ready: $ready})
USING INDEX SEEK view:GmvView(model, ready)
RETURN view.id AS id, view.origin AS origin, view.seed AS seed, view.nodes AS nodes, view.edges AS edges,
       view.outputs AS outputs, view.uses AS uses, view.evicted AS evicted,
       (datetime().epochMillis - view.used_at.epochMillis) / 1000.0 AS idle
