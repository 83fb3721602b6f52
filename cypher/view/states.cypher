// The write progress of each of these views. A view that is absent has no row.
UNWIND $ids AS id
MATCH (view:GmvView {id: id})
USING INDEX SEEK view:GmvView(id)
RETURN id, view.ready AS ready, view.evicted AS evicted, view.attempt AS attempt,
       view.written_nodes AS nodes, view.written_edges AS edges
