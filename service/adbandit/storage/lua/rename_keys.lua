-- Rename the first half of KEYS to the second half.
local key_count = #KEYS / 2
for i = 1, key_count do
  -- A source is missing if it has expired, or if this call is a retry.
  if redis.call('EXISTS', KEYS[i]) == 1 then redis.call('RENAME', KEYS[i], KEYS[key_count + i]) end
end
