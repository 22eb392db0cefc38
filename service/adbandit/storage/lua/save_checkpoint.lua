-- Stores a context model that includes every observation up to `last_id`.
local state_key, model_key, observations_key, changed_key = unpack(KEYS)
local config_version, model_format, model, last_id, initial_id = unpack(ARGV)

local function get_commit_number(entry_id) return tonumber(entry_id:match('^%d+')) end

if redis.call('HGET', state_key, 'config') ~= config_version then return end
local stored_format, stored_id = unpack(redis.call('HMGET', model_key, 'format', 'last_id'))
if last_id == '' then
  if stored_format == model_format then return end  -- another worker has started the stream
  redis.call('HSET', model_key, 'format', model_format, 'last_id', initial_id, 'data', model)
  redis.call('UNLINK', observations_key)
  redis.call('XADD', observations_key, initial_id, 'd', '', 'e', '')
  return record_changed_keys(changed_key)
end

if stored_format ~= model_format or get_commit_number(stored_id) >= get_commit_number(last_id) then return end
-- After a rollback the entry is gone, and the model includes observations that Redis has lost.
if #redis.call('XRANGE', observations_key, last_id, last_id) == 0 then return end
-- A running backup needs the stream from the checkpoint that it copies.
if redis.call('EXISTS', changed_key) == 1 then return end
redis.call('HSET', model_key, 'last_id', last_id, 'data', model)
-- One more interval is kept, so that a worker slightly behind need not load the checkpoint.
redis.call('XTRIM', observations_key, 'MINID', stored_id)
