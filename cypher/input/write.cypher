// Replace buckets of remembered inputs by longer ones. Needs the index lock.
UNWIND range(0, size($buckets) - 1) AS position
MERGE (bucket:GmvAnswer {key: $prefix + $buckets[position]})
SET bucket.model = $model, bucket.entries = $entries[position], bucket.inputs = $counts[position]
