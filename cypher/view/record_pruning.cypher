// Record what pruning saved, once for each id. Needs the index lock.
UNWIND $records AS record
MERGE (pruned:GmvPruned {id: $model + '/' + record.id})
ON CREATE SET pruned.model = $model, pruned.views = record.views, pruned.nodes = record.nodes,
              pruned.outputs = record.outputs
