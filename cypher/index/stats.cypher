// The counts of one generation, after and before minimisation and pruning.
CALL () {
  MATCH (view:GmvView {model: $model, ready: true})
  USING INDEX SEEK view:GmvView(model, ready)
  RETURN count(*) AS views, sum(view.nodes) AS nodes, sum(view.edges) AS edges,
         sum(view.added_nodes) AS view_nodes, sum(view.added_outputs) AS view_outputs
}
CALL () {
  MATCH (pruned:GmvPruned)
  USING INDEX SEEK pruned:GmvPruned(id)
  WHERE pruned.id STARTS WITH $model
  RETURN sum(pruned.views) AS pruned_views, sum(pruned.nodes) AS pruned_nodes,
         sum(pruned.outputs) AS pruned_outputs
}
CALL () {
  MATCH (answer:GmvAnswer)
  USING INDEX SEEK answer:GmvAnswer(key)
  WHERE answer.key STARTS WITH $model + '/o/'
  RETURN count(*) AS answers, count(answer.views) AS outputs
}
RETURN views, nodes, edges, outputs, answers, pruned_views,
       view_nodes + pruned_nodes AS added_nodes, view_outputs + pruned_outputs AS added_outputs
