-- Runs one workload for wrk.py, which sets the WRK_* variables and writes the file `values`.
local ffi = require("ffi")
ffi.cdef([[
  typedef struct { long s, us; } timeval;
  int gettimeofday(timeval *, void *);
  int usleep(unsigned);
]])
local time_buffer = ffi.new("timeval")
local function get_time()
  ffi.C.gettimeofday(time_buffer, nil)
  return tonumber(time_buffer.s) + tonumber(time_buffer.us) / 1e6
end

local path, body = os.getenv("WRK_PATH"), os.getenv("WRK_BODY")
local use_values_once = os.getenv("WRK_USE_VALUES_ONCE") == "True"
local expected_status = tonumber(os.getenv("WRK_EXPECTED_STATUS"))
local expected_text = os.getenv("WRK_EXPECTED_TEXT")
local capture_pattern = os.getenv("WRK_CAPTURE_PATTERN")
local connection_count = tonumber(os.getenv("WRK_CONNECTIONS"))
local rate = tonumber(os.getenv("WRK_RATE"))

local requests, request_count, scheduled_count = {}, 0, 0
local capture_file, schedule_start, load_thread
-- response_count, first_request_time, last_response_time and failure are global, because `done`
-- runs in another Lua state and reads them with thread:get.

function init()
  local method = body == "" and "GET" or "POST"
  for value in io.lines("values") do
    local request_path, request_body = path:gsub("%$", value), (body:gsub("%$", value))
    requests[#requests + 1] = wrk.format(method, request_path, nil, request_body)
  end
  capture_file = io.open("captures", "w")
  capture_file:setvbuf("line")
  response_count = 0
end

function request()
  request_count = request_count + 1
  if request_count == 2 then -- wrk uses the first call only to validate the script
    -- A saturated server accepts connections slowly, so let it accept them all first.
    if rate == 0 then ffi.C.usleep(50000 + 200 * connection_count) end
    first_request_time = get_time()
  end
  if use_values_once and request_count >= #requests then wrk.thread:stop() end
  if use_values_once and request_count > #requests then return "" end
  return requests[(request_count - 1) % #requests + 1]
end

if rate > 0 then
  function delay()
    schedule_start, scheduled_count = schedule_start or get_time(), scheduled_count + 1
    return math.max(0, (schedule_start + scheduled_count / rate - get_time()) * 1000)
  end
end

function response(status, _, response_body)
  if status ~= expected_status or not response_body:find(expected_text, 1, true) then
    failure = "HTTP " .. status .. " " .. response_body:sub(1, 300)
    return wrk.thread:stop()
  end
  response_count, last_response_time = response_count + 1, get_time()
  if capture_pattern ~= "" then capture_file:write(response_body:match(capture_pattern), "\n") end
end

function setup(thread) load_thread = thread end

function done(summary, latency)
  local errors = summary.errors
  local error_count = errors.connect + errors.read + errors.write + errors.timeout
  local message = load_thread:get("failure")
    or error_count > 0 and error_count .. " socket errors or timeouts"
  if message then
    io.stderr:write(message)
    os.exit(1)
  end
  local end_time = load_thread:get("last_response_time")
  local elapsed_s = end_time and end_time - load_thread:get("first_request_time") or 0
  print(load_thread:get("response_count"), elapsed_s, latency:percentile(50), latency:percentile(99))
end
