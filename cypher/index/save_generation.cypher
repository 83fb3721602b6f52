// Create a generation if it is absent, add to its facts, and mark it as the last written. Needs the index lock.
MATCH (index:GmvIndex {name: $name})
MERGE (model:GmvModel {id: $model})
ON CREATE SET model.fingerprint = $fingerprint, model.created_at = datetime(), model.facts = []
SET model.recipe = $recipe, model.certificate = $certificate, model.rounds = $rounds, model.family = $family,
    model.facts = model.facts + [fact IN $facts WHERE NOT fact IN model.facts],
    model.written_at = datetime.realtime()
MERGE (index)-[:GMV_HAS]->(model)
