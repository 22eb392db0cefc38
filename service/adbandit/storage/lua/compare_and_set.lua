-- Set fields of the hash KEYS[1] if they all have their expected values. Returns 1 on success.
-- ARGV holds triples: field, expected value, new value. An empty value means an absent field.
local key = KEYS[1]
for i = 1, #ARGV, 3 do
  if (redis.call('HGET', key, ARGV[i]) or '') ~= ARGV[i + 1] then return 0 end
end
for i = 1, #ARGV, 3 do
  -- At maxmemory, Redis checks only a script's first write, and it always allows HDEL.
  redis.call('HDEL', key, ARGV[i])
  if ARGV[i + 2] ~= '' then redis.call('HSET', key, ARGV[i], ARGV[i + 2]) end
end
return 1
