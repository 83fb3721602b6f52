// The nodes of a history that were added, removed or changed between two versions, with both outputs.
// Float32 outputs within a relative 2^-21 count as equal. An expired version gives no rows.
// $index (text) the index's name
// $history (text) the history's name
// $since (integer) the earlier version
// $until (integer) the later version, by default the last [default: null]
// $limit (integer) the maximum row count [default: 1000]
MATCH (history:GmvHistory {index: $index, name: $history})
WITH history, coalesce($until, history.head) AS until
WHERE history.oldest <= $since <= until <= history.head
MATCH (commit:GmvCommit {history: history.id})
USING INDEX SEEK commit:GmvCommit(history, version)
WHERE $since < commit.version <= until
WITH history, until, commit, split(split(commit.recipe, '"results":')[1], '"structure":')[0] AS results
WITH history, until, commit,
     CASE WHEN results CONTAINS '"float64"' OR results CONTAINS '"int' THEN 0 ELSE 2.0 ^ -21 END AS tolerance
MATCH (touched:GmvState)
USING INDEX SEEK touched:GmvState(batch)
WHERE touched.batch STARTS WITH commit.id
WITH history, tolerance, touched, [version IN [$since, until] | head(COLLECT {
  MATCH (state:GmvState {series: touched.series, node: touched.node})
  USING INDEX SEEK state:GmvState(series, node, version)
  WHERE state.version <= version AND EXISTS {
    MATCH (published:GmvCommit {history: history.id, version: state.version})
    WHERE state.batch STARTS WITH published.id
  }
  RETURN state
  ORDER BY state.series DESC, state.node DESC, state.version DESC
  LIMIT 1
})] AS states
WHERE states[1] = touched
WITH history, tolerance, touched, states[0].output AS before, touched.output AS after
WITH history, touched, before, after, CASE
  WHEN before IS NULL AND after IS NULL THEN null
  WHEN before IS NULL THEN 'added'
  WHEN after IS NULL THEN 'removed'
  WHEN size(before) <> size(after) OR any(i IN range(0, size(after) - 1) WHERE
    isNaN(before[i]) <> isNaN(after[i]) OR (before[i] <> after[i] AND NOT isNaN(after[i]) AND (tolerance = 0
      OR (before[i] > 0) <> (after[i] > 0)
      OR abs(toFloat(before[i]) - after[i]) > tolerance * abs(toFloat(before[i]))
      OR abs(toFloat(before[i]) - after[i]) > tolerance * abs(after[i])))) THEN 'changed'
END AS change
WHERE change IS NOT NULL
RETURN substring(touched.series, size(history.id)) AS label, touched.node AS node, change, before, after
LIMIT $limit
