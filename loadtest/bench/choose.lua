-- The baseline's /choose: select by UCB, count the impression, and store the decision.
local impressions_key, rewards_key, decision_key = KEYS[1], KEYS[2], KEYS[3]
local impressions = redis.call("LRANGE", impressions_key, 0, -1)
local rewards = redis.call("LRANGE", rewards_key, 0, -1)

local rounds = 1
for ad = 1, #impressions do
  impressions[ad] = tonumber(impressions[ad])
  rounds = rounds + impressions[ad]
end

local log_term = math.log(#impressions * rounds / 0.05)
local best_ad, best_index = 1, -1
for ad, count in ipairs(impressions) do
  local index = count == 0 and math.huge or rewards[ad] / count + math.sqrt(log_term / count)
  if index > best_index then best_ad, best_index = ad, index end
end

redis.call("LSET", impressions_key, best_ad - 1, impressions[best_ad] + 1)
redis.call("SET", decision_key, best_ad - 1, "EX", 86400)
return best_ad - 1
