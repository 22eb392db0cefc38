-- Precedes every script, after the constants that schema.py generates.

-- Lua's own conversion would write large integers with an exponent.
local function format_integer(number) return string.format('%d', number) end

-- During a backup, the set at `changed_key` lists the keys that must be copied again.
local function record_changed_keys(changed_key)
  if redis.call('EXISTS', changed_key) == 0 then return end
  for _, key in ipairs(KEYS) do redis.call('SADD', changed_key, key) end
end

