-- Records a conversion once per decision and order. conversions.py builds the inputs.
local state_key, log_key, changed_key, orders_key, totals_key, day_key, hour_key = unpack(KEYS)
local conversion, log_record = cjson.decode(ARGV[1]), ARGV[2]

if redis.call('EXISTS', state_key) == 0 then return 'expired' end  -- the placement was purged
if redis.call('HGET', orders_key, conversion.order) then return 'duplicate' end
if #redis.call('HKEYS', orders_key) >= conversion.max_orders then return 'ignored' end
redis.call('HSET', orders_key, conversion.order, '')  -- not a set, which backups omit
redis.call('EXPIREAT', orders_key, conversion.orders_expiry)

local function add_conversion(key, field)
  redis.call('HINCRBYFLOAT', key, field .. ':count', 1)
  -- Not HINCRBY, whose overflow would abort the script midway.
  redis.call('HINCRBYFLOAT', key, field .. ':micros', conversion.value_micros)
end

add_conversion(totals_key, conversion.totals_field)
add_conversion(day_key, conversion.rollup_field)
add_conversion(hour_key, conversion.rollup_field)
redis.call('EXPIREAT', hour_key, conversion.hour_expiry)

if redis.call('EXISTS', log_key) == 1 then
  local log_ms, log_bytes = unpack(redis.call('HMGET', state_key, 'log_ms', 'log_bytes'))
  redis.call('XADD', log_key, log_ms .. '-' .. log_bytes, 'd', '', 'e', log_record)
  redis.call('HINCRBYFLOAT', state_key, 'log_bytes', #log_record + LOG_ENTRY_OVERHEAD_BYTES)
end
record_changed_keys(changed_key)
return 'recorded'
