-- Argo CD's health check for all five kinds. It uses none of Lua's libraries, which Argo CD keeps closed.
local status = obj.status or {}
local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end

local ready = conditions.Ready
if ready == nil or status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "Waiting for the kvscope operator" }
end

local health = "Progressing"
if conditions.Stalled ~= nil then
  health = "Degraded"
elseif ready.reason == "AwaitingApproval" then
  health = "Suspended"
elseif ready.status == "True" then
  -- Also with spec.suspend, which is a state that git asked for: Suspended then always means "approve me".
  health = "Healthy"
end
return { status = health, message = ready.message }
