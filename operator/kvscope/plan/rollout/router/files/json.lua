-- Finds values in JSON text without building them. A value is the position of its first byte.
-- The text may be cut short, or no JSON at all: then there is less to find, and never an error.

local find, byte, sub = string.find, string.byte, string.sub
local QUOTE, BACKSLASH, OPEN_ARRAY, OPEN_OBJECT, COMMA = byte('"\\[{,', 1, 5)
local KINDS = {[QUOTE] = "string", [OPEN_ARRAY] = "array", [OPEN_OBJECT] = "object"}
-- Quotes and brackets. Text with more is read as if it were cut short, which bounds the time for any body.
local MOST_MARKS = 400000

local Json = {}
Json.__index = Json

function Json.new(text)
  return setmetatable({text = text, marks = MOST_MARKS}, Json)
end

function Json:kind(at)
  return at and KINDS[byte(self.text, at)]
end

function Json:after_space(at)
  return (find(self.text, "%S", at))
end

-- The position of a value's last byte, or nil if it is cut short.
function Json:finish(at)
  local text, marks, depth = self.text, self.marks, 0
  if not KINDS[byte(text, at)] then
    local beyond = find(text, "[],}%s]", at + 1)
    self.marks = marks - 1
    return marks > 0 and beyond and beyond - 1 or nil
  end
  while at and marks > 0 do
    local mark = byte(text, at)
    if mark == QUOTE then
      repeat
        at, marks = find(text, '"', at + 1, true), marks - 1
        local before = at and at - 1
        while before and byte(text, before) == BACKSLASH do before = before - 1 end
      until not at or marks <= 0 or (at - before) % 2 == 1
    else
      depth, marks = depth + ((mark == OPEN_ARRAY or mark == OPEN_OBJECT) and 1 or -1), marks - 1
    end
    if depth == 0 or not at then break end
    at = find(text, '[]["{}]', at + 1)
  end
  self.marks = marks
  return marks > 0 and at or nil
end

-- What follows a value in its array or object.
function Json:next(at)
  local last = self:finish(at)
  local comma = last and self:after_space(last + 1)
  return comma and byte(self.text, comma) == COMMA and self:after_space(comma + 1) or nil
end

function Json:first(array)
  local at = self:kind(array) == "array" and self:after_space(array + 1)
  return at and sub(self.text, at, at) ~= "]" and at or nil
end

-- An object's values by name, less those that are null, false, 0 or empty.
function Json:members(object)
  local found, text = {}, self.text
  local at = self:kind(object) == "object" and self:after_space(object + 1)
  while self:kind(at) == "string" do
    local last = self:finish(at)
    local _, colon = find(text, "^%s*:", (last or #text) + 1)
    local value = colon and self:after_space(colon + 1)
    if not value then break end
    local empty = find(text, "^[nf]", value) or find(text, '^""', value)
      or find(text, "^0[^.]", value) or find(text, "^[[{]%s*[]}]", value)
    found[sub(text, at + 1, last - 1)] = not empty and value or nil
    at = self:next(value)
  end
  return found
end

-- A value as it is written, and a string without its quotes. Of one that is cut short, just `part` bytes,
-- since the place of the cut depends on the length of the headers.
function Json:written(at, part)
  local last, quoted = self:finish(at), self:kind(at) == "string" and 1 or 0
  return sub(self.text, at + quoted, last and last - quoted or at + part)
end

function Json:string(at)
  return self:kind(at) == "string" and self:written(at, 256) or nil
end

return Json
