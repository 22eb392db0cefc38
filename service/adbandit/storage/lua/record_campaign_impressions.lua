-- Adds one user's impressions of frequency-capped campaigns, as pairs of expiry time and member.
local user_key = KEYS[1]
redis.call('ZADD', user_key, unpack(ARGV, 3))
redis.call('ZREMRANGEBYSCORE', user_key, 0, ARGV[1])
if redis.call('TTL', user_key) < tonumber(ARGV[2]) then redis.call('EXPIRE', user_key, ARGV[2]) end
