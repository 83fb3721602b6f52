// A range index on a written property, for seeks by value or prefix.
CREATE RANGE INDEX IF NOT EXISTS FOR (n:`{label}`) ON (n.`{property}`)
