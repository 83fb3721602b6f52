// Those of the named buckets of remembered inputs that exist.
UNWIND $buckets AS name
MATCH (bucket:GmvAnswer {key: $prefix + name})
USING INDEX SEEK bucket:GmvAnswer(key)
WITH name, bucket.entries AS entries
WHERE entries IS NOT NULL
WITH collect(name) AS buckets, collect(entries) AS entries
RETURN buckets, entries, $request_id AS request_id
