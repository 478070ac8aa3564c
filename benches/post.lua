-- For wrk: POSTs a file, with {key} made unique, and prints the result as one line of JSON.
-- Arguments: the file, a bearer token, and a prefix for keys.

function init(args)
  local body = assert(io.open(args[1], "rb")):read("*a")
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
  wrk.headers["Authorization"] = "Bearer " .. args[2]
  wrk.body = body:gsub("{key}", args[3] .. "0000000000")
  local whole = wrk.format()
  local before, after = whole:match("^(.-" .. args[3] .. ")0000000000(.*)$")
  if not before then return end
  local count = 0
  request = function()
    count = count + 1
    return before .. string.format("%010d", count) .. after
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"requests": %d, "rate": %f, "p50_us": %d, "p99_us": %d, "failed": %d}',
    summary.requests, summary.requests / summary.duration * 1e6, latency:percentile(50), latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
