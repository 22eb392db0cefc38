-- The baseline's /feedback: add the reward, once per decision.
local rewards_key, decision_key, reward = KEYS[1], KEYS[2], ARGV[1]
local ad = redis.call("GETDEL", decision_key)
if not ad then return 0 end
redis.call("LSET", rewards_key, ad, redis.call("LINDEX", rewards_key, ad) + reward)
return 1
