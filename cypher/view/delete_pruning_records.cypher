// Delete up to $limit of a generation's records of pruning. Needs the index lock.
MATCH (pruned:GmvPruned)
USING INDEX SEEK pruned:GmvPruned(id)
WHERE pruned.id STARTS WITH $model + '/'
WITH pruned LIMIT $limit
DELETE pruned
RETURN count(*) AS deleted
