-- Applies one settlement, unless another has changed the ledger since it was read.
-- ARGV: the expected summary, the new summary, and the changed fields of each other key as JSON.
local ledger_key = KEYS[1]
if (redis.call('HGET', ledger_key, 'ledger') or '') ~= ARGV[1] then return 0 end
redis.call('HSET', ledger_key, 'ledger', ARGV[2])
for i = 2, #KEYS do
  for field, value in pairs(cjson.decode(ARGV[i + 1])) do redis.call('HSET', KEYS[i], field, value) end
end
return 1
