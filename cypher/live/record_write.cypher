// Record which model and declaration, as $fingerprint, write $targets. Idempotent. The first SET takes the lock.
// `revision` counts changes of the fingerprint, so it shows whether another writer interleaved with this one.
// `complete` means that every node has the value of `fingerprint`. A null $complete can only clear it.
UNWIND $targets AS target
MATCH (write:GmvWrite {database: $database, label: target.label, property: target.property})
SET write.locked = true
REMOVE write.locked
WITH write, target, write.revision AS old_revision, write.complete AS was_complete,
     write.fingerprint = $fingerprint AS is_same
WITH write, target, was_complete AND is_same AS is_complete,
     old_revision + CASE WHEN is_same THEN 0 ELSE 1 END AS revision
SET write.index = $index, write.generation = $generation, write.fingerprint = $fingerprint,
    write.revision = revision, write.written_at = datetime({timezone: 'UTC'}),
    write.complete = coalesce($complete, is_complete) AND (is_complete OR revision = target.revision)
