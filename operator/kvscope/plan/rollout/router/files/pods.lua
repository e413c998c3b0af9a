-- The pods that may get requests: DNS names them, they pass their checks, and the operator bars none of them.

local BARRED = os.getenv("KVSCOPE_ROUTER_DIR") .. "/barred"
local pods = {usable = {}, ever_reached = false}

-- A file in memory, which the kubelet keeps equal to one of the pod's annotations.
local function barred_addresses()
  local addresses, file = {}, io.open(BARRED)
  if not file then return nil end
  for address in file:read("a"):gmatch("%S+") do addresses[address] = true end
  file:close()
  return addresses
end

local function seed_of(address)
  local hash = 0xcbf29ce484222325
  for index = 1, #address do hash = (hash ~ address:byte(index)) * 0x100000001b3 end
  return hash
end

core.register_task(function()
  local servers, barred = core.backends.pods.servers, {}
  while true do
    barred = barred_addresses() or barred
    local usable = {}
    for name, server in pairs(servers) do
      local address = name ~= "service" and (server:get_addr() or ""):match("^%[?([%x.:]+)%]?:%d+$")
      if address and barred[address] then
        server:set_drain()
      elseif address then
        server:set_ready()
        local stats = server:get_stats()
        if stats.status:find("^UP") then
          usable[#usable + 1] = {name = name, address = address, seed = seed_of(address)}
          pods.ever_reached = pods.ever_reached or (stats.check_status or ""):find("L7OK") ~= nil
        end
      end
    end
    pods.usable = usable
    core.msleep(200)
  end
end)

return pods
