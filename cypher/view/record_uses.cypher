// Record that views were used, `idle` seconds ago. Needs the index lock.
// Idempotent: the generation keeps the ids of its latest updates, and ignores a repeat of one.
MATCH (model:GmvModel {id: $model})
WHERE NOT $update_id IN coalesce(model.use_updates, [])
SET model.use_updates = ([$update_id] + coalesce(model.use_updates, []))[..256]
WITH model
UNWIND range(0, size($ids) - 1) AS position
MATCH (view:GmvView {id: $ids[position]})
USING INDEX SEEK view:GmvView(id)
WHERE view.ready
WITH view, position, datetime() - duration({seconds: $idle[position]}) AS time
SET view.uses = view.uses + $uses[position],
    view.used_at = CASE WHEN time > view.used_at THEN time ELSE view.used_at END
