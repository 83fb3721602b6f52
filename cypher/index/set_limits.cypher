// Replace a generation's limits and bounds. Needs the index lock.
MATCH (model:GmvModel {id: $model})
SET model.limits = $limits, model.bounds = $bounds
