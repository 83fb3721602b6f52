// One node whose key is null, or is not text where the keys are ($text), or not an integer where they are.
// Pages of the key's index skip such nodes. A node that is being deleted has no key, but no labels either.
MATCH (n:`{label}`)
WHERE NOT n:`{without}`
  AND NOT CASE WHEN $text THEN n.`{key}` IS :: STRING NOT NULL ELSE n.`{key}` IS :: INTEGER NOT NULL END
WITH n, n.`{key}` AS key SKIP 0
WHERE size(labels(n)) > 0
RETURN elementId(n) AS id, key
LIMIT 1
