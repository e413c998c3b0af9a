-- Which conversation a request belongs to: its session's name, or else its opening.
-- It is the gate's rule (gate/access/conversations.py), and a test holds the two together.

local Json = require("json")

local OPENING_CHARACTERS, OPENING_TOKENS = 1024, 256
local PROMPTS = {"prompt", "input", "query", "queries", "text_1", "data_1"}

local function first_of_batch(json, value, of_strings)
  local first = json:first(value)
  local kind = json:kind(first)
  return (kind == "array" or of_strings and kind == "string") and first or value
end

-- Clients write one text as a string or as a block, and move `cache_control` along with each turn.
local function text_of(json, part)
  if json:kind(part) ~= "object" then return json:written(part, OPENING_CHARACTERS) end
  local members, texts = json:members(part), {}
  if members.text then return json:written(members.text, OPENING_CHARACTERS) end
  members.cache_control = nil
  for name, value in pairs(members) do texts[#texts + 1] = name .. json:written(value, OPENING_CHARACTERS) end
  table.sort(texts)
  return table.concat(texts)
end

local function add_content(texts, json, content)
  local is_list = json:kind(content) == "array"
  local part = content
  if is_list then part = json:first(content) end
  while part do
    texts[#texts + 1] = text_of(json, part)
    part = is_list and json:next(part)
  end
end

local function opening_of_prompt(json, body)
  local prompt
  for _, name in ipairs(PROMPTS) do prompt = prompt or body[name] end
  if not prompt then return "" end
  prompt = first_of_batch(json, prompt, true)
  if json:kind(prompt) ~= "array" then return text_of(json, prompt):sub(1, OPENING_CHARACTERS) end
  local tokens, token = {}, json:first(prompt)
  while token and #tokens < OPENING_TOKENS do
    tokens[#tokens + 1] = json:written(token, 0)
    token = json:next(token)
  end
  return table.concat(tokens, ",")
end

local function opening(path, json, body)
  local chat = body[path:find("/v1/responses/?$") and "input" or "messages"]
  if not chat then return opening_of_prompt(json, body) end
  chat = first_of_batch(json, chat)
  local texts = {}
  add_content(texts, json, body.system or body.instructions)
  -- The Responses API takes a first turn as plain text, and later ones as a list.
  local message = json:first(chat) or chat
  while message do
    local is_object, members = json:kind(message) == "object", json:members(message)
    add_content(texts, json, members.content or not is_object and message or nil)
    message = is_object and json:string(members.role) ~= "user" and json:next(message)
  end
  return table.concat(texts)
end

-- Gives "session" or "opening", and the text that every turn of the conversation has.
return function(path, text, header)
  if header ~= "" then return "session", header end
  local body = Json.new(text):members(text:find("{", 1, true))
  local json = Json.new(text)
  local name = json:string(body.prompt_cache_key) or json:string(body.session_id)
    or json:string(json:members(body.metadata).user_id)
  if name then return "session", name end
  return "opening", opening(path, json, body)
end
