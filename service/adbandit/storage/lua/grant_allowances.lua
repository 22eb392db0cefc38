-- Grants impressions to placements, keeping the sum of all their leases within `limit`.
-- Each request is {placement, granted, returned, used, desired remaining}. Returns each `granted`.
local grants_key = KEYS[1]
local limit, requests, pacing_state = tonumber(ARGV[1]), cjson.decode(ARGV[2]), ARGV[3]

local leases, fields = {}, redis.call('HGETALL', grants_key)
for i = 1, #fields, 2 do
  local placement = fields[i]:match('^lease:(.*)')
  if placement then leases[placement] = cjson.decode(fields[i + 1]) end
end
for _, request in ipairs(requests) do
  local placement, granted, returned, used = unpack(request)
  local stored = leases[placement] or {0, 0}
  returned = math.max(stored[2], returned)
  -- Impressions served while the campaign had no limit count as granted.
  leases[placement] = {math.max(stored[1], granted, returned + used), returned}
end

local available = limit
for _, lease in pairs(leases) do available = available - (lease[1] - lease[2]) end
local results = {}
for i, request in ipairs(requests) do
  local placement, _, _, used, desired = unpack(request)
  local granted, returned = unpack(leases[placement])
  local amount = math.max(math.min(used + desired - (granted - returned), available), 0)
  available, results[i] = available - amount, granted + amount
  redis.call('HSET', grants_key, 'lease:' .. placement, string.format('[%d,%d,%d]', results[i], returned, used))
end
if pacing_state ~= '' then redis.call('HSET', grants_key, 'pacing', pacing_state) end
return results
