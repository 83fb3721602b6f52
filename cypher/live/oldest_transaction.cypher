// The start of the oldest open transaction, this one included. No uncommitted edit was made before it.
SHOW TRANSACTIONS YIELD startTime
RETURN min(datetime(toString(startTime)).epochMillis) AS milliseconds
