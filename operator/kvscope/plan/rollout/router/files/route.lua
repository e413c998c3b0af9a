-- Chooses a request's pod.
--
-- Each conversation ranks the pods by a hash of its caller, itself and their addresses. So routers agree without
-- talking, none remembers anything, and a pod that joins takes only its own share of the conversations.
-- A request passes over a pod only for its own caller's load there: another's must never decide where it goes.

local Json, conversation_of, pods = require("json"), require("conversation"), require("pods")

-- Fewer open requests than this, through one router, never crowd a pod.
local CROWD = 16
local GATEWAY_HEADERS = os.getenv("KVSCOPE_GATEWAY_HEADERS") or ""

local function header(txn, name)
  return txn.sf:req_fhdr(name) or ""
end

-- A token is renewed in the middle of a conversation, and its subject stays. The pod checks that it is genuine.
local function holder_of(txn, credential)
  local payload = credential:match("^[%w_-]+%.([%w_-]+)%.[%w_-]+$")
  local json = Json.new(payload and txn.c:ub64dec(payload) or "")
  local claims = json:members(1)
  local subject = json:string(claims.sub)
  return subject and (json:string(claims.iss) or "") .. "\n" .. subject or credential
end

-- Gives who calls, and the same with the secret in it, so that no one can add to another's load.
local function caller_of(txn)
  local bearer = header(txn, "authorization"):match("^[Bb][Ee][Aa][Rr][Ee][Rr] +(%S+)")
  local key, behind = header(txn, "x-api-key"), ""
  bearer = bearer or key
  if key == "" then key = bearer end
  for name in GATEWAY_HEADERS:gmatch("%S+") do
    local value = header(txn, name)
    if value ~= "" then behind = behind .. "\n" .. name .. ":" .. value end
  end
  return holder_of(txn, bearer) .. "\n" .. holder_of(txn, key) .. behind, bearer .. "\n" .. key .. behind
end

local function mix(x)
  x = (x ~ (x >> 30)) * 0xbf58476d1ce4e5b9
  x = (x ~ (x >> 27)) * 0x94d049bb133111eb
  return x ~ (x >> 31)
end

local function best(usable, hash, fits)
  local chosen, highest
  for _, pod in ipairs(usable) do
    local score = mix(hash ~ pod.seed)
    if (not chosen or score > highest) and (not fits or fits(pod)) then chosen, highest = pod, score end
  end
  return chosen
end

core.register_action("route", {"http-req"}, function(txn)
  local usable = pods.usable
  if #usable == 0 then return end
  local caller, secret = caller_of(txn)
  local by, text = conversation_of(txn.sf:path(), txn.sf:req_body(), header(txn, "x-session-id"))
  local hash = txn.c:xxh64(caller .. "\n" .. by .. text)
  local account = txn.c:hex(txn.c:sha1(secret)):sub(1, 32)

  local function place(pod) return account .. pod.name end
  local function load(pod) return txn.c:table_conn_cur(place(pod), "places") or 0 end

  local pod = best(usable, hash)
  if load(pod) >= CROWD then
    local mean = 0
    for _, each in ipairs(usable) do mean = mean + load(each) / #usable end
    -- Three standard deviations over the mean, which hashing alone all but never gives.
    local most = math.max(CROWD, mean + 3 * math.sqrt(mean))
    local other = best(usable, hash, function(each) return load(each) < most end)
    if other and other ~= pod then pod, by = other, "spilled" end
  end
  txn:set_var("txn.pod", pod.name)
  txn:set_var("txn.place", place(pod))
  txn.http:req_set_header("x-kvscope-route", by)
end)

core.register_fetches("has_reached_a_pod", function() return pods.ever_reached and 1 or 0 end)
