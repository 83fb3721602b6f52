// Delete the record of a commit that was never published.
MATCH (:GmvHistory {index: $index, name: $name})-[:GMV_PENDING]->(commit:GmvCommit)
WHERE commit.id = $id
DETACH DELETE commit
