-- For wrk: POSTs a file, and prints the result as one line of JSON.
-- In the file, {key} becomes a text that no other request has, or {nnn} counts from 000 to 999 and around.
-- Arguments: the file, a bearer token, and a prefix for keys.

function init(args)
  local body = assert(io.open(args[1], "rb")):read("*a")
  local unique = args[3] .. "0000000000"
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
  -- MCP requires both.
  wrk.headers["Accept"] = "application/json, text/event-stream"
  wrk.headers["Authorization"] = "Bearer " .. args[2]
  wrk.body = body:gsub("{key}", unique):gsub("{nnn}", "@@@")
  local whole, count = wrk.format(), 0

  -- Without a `request` function, wrk sends the same bytes each time at no cost.
  local function vary(pattern, fill)
    local before, after = whole:match("^(.-)" .. pattern .. "(.*)$")
    if before then
      request = function()
        count = count + 1
        return before .. fill() .. after
      end
    end
  end
  vary(unique, function() return string.format("%s%010d", args[3], count) end)
  vary("@@@", function() return string.format("%03d", count % 1000) end)
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"requests": %d, "rate": %f, "p50_us": %d, "p99_us": %d, "failed": %d}',
    summary.requests, summary.requests / summary.duration * 1e6, latency:percentile(50), latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
