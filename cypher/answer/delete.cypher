// Delete up to $limit of a generation's answers. Needs the index lock.
MATCH (answer:GmvAnswer)
USING INDEX SEEK answer:GmvAnswer(key)
WHERE answer.key STARTS WITH $model + '/'
WITH answer LIMIT $limit
DELETE answer
RETURN count(*) AS deleted
