-- Create the set to which commits and edits add the keys that they change during a backup.
local changed_key, backup_token, ttl_s = KEYS[1], ARGV[1], ARGV[2]
-- At maxmemory, Redis checks only a script's first write, and it always allows UNLINK.
redis.call('UNLINK', changed_key)
redis.call('SADD', changed_key, backup_token)
redis.call('EXPIRE', changed_key, ttl_s)
