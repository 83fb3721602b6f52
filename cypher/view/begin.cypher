// Start a view that is too large for one transaction. No reader sees it until it is ready. Needs the index lock.
CREATE (view:GmvView {model: $model, ready: false, used_at: datetime(), uses: 0,
                      attempt: randomUUID(), written_nodes: 0, written_edges: 0})
SET view += $properties
