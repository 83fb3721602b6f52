// Delete a generation whose views and answers have been deleted. Needs the index lock.
MATCH (model:GmvModel {id: $model})
DETACH DELETE model
