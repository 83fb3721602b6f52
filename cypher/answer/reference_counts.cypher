// A lower bound on each answer's references from ready views. Any unfinished view may be among those counted.
CALL () {
  MATCH (view:GmvView {model: $model, ready: false})
  USING INDEX SEEK view:GmvView(model, ready)
  RETURN count(*) AS unfinished
}
UNWIND range(0, size($keys) - 1) AS position
MATCH (answer:GmvAnswer {key: $keys[position]})
USING INDEX SEEK answer:GmvAnswer(key)
WITH position, answer.views - unfinished AS views
WHERE views > 0
WITH collect(position) AS positions, collect(views) AS views
RETURN positions, views, $request_id AS request_id
