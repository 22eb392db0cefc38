-- Write one KeySnapshot of a backup. A stream is appended to; any other key is replaced.
local key, key_type, expires_at_ms = KEYS[1], ARGV[1], ARGV[2]
local FIRST_VALUE = 3

if key_type == 'stream' then
  for i = FIRST_VALUE, #ARGV, 3 do
    local is_retry = #redis.call('XRANGE', key, ARGV[i], '+', 'COUNT', 1) > 0
    if not is_retry then redis.call('XADD', key, ARGV[i], 'd', ARGV[i + 1], 'e', ARGV[i + 2]) end
  end
  return
end

-- At maxmemory, Redis checks only a script's first write. It rejects SET but would allow UNLINK.
redis.call('SET', key, key_type == 'string' and ARGV[FIRST_VALUE] or '')
if key_type ~= 'string' then
  redis.call('UNLINK', key)
  for i = FIRST_VALUE, #ARGV, 2 do
    if key_type == 'hash' then
      redis.call('HSET', key, ARGV[i], ARGV[i + 1])
    else
      redis.call('ZADD', key, ARGV[i + 1], ARGV[i])
    end
  end
end
if tonumber(expires_at_ms) >= 0 then redis.call('PEXPIREAT', key, expires_at_ms) end
